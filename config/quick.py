# What `bash run.sh` trains: the default model on the demo, with the root loss and half the steps.
out_dir = "out/quick"
root_loss = True
max_iters = 1200
eval_samples = 100
