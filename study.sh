#!/usr/bin/env bash
# The paper's experiments, from scratch. Stop it at any time: the same command goes on from there.
#   bash study.sh               on a CPU, into out/study_cpu
#   SCALE=paper bash study.sh   7 grammars x 5 variants on all of this machine's GPUs, into out/study_paper
# SEEDS="0 1 2" sets the seeds. TREES=folder, of Penn-style *.ptb files, adds the treebank experiment.
set -euo pipefail
cd "$(dirname "$0")"
export PATH="$PWD/.venv/bin:$PATH" # run.sh's environment, if there is one

case "${SCALE:=cpu}" in
cpu)
    grammars="cfg3f_mini" seeds=${SEEDS:-0} samples=5000 snapshot_interval=1000
    train="python train.py" probe="python probe.py"
    gpt=config/study.py encoder="config/study.py config/encoder.py"
    implicit=config/implicit_cpu.py robust=config/robust_cpu.py
    ;;
paper)
    grammars="cfg3b cfg3i cfg3h cfg3g cfg3e1 cfg3e2 cfg3f" seeds=${SEEDS:-0} samples=20000 snapshot_interval=10000
    train="torchrun --nproc_per_node=gpu train.py" probe="python probe.py config/probe_paper.py"
    gpt=config/paper.py encoder=config/cfg3f_encoder.py
    implicit=config/implicit.py robust=config/robust.py
    ;;
*)
    echo "SCALE must be cpu or paper" >&2
    exit 2
    ;;
esac
out=out/study_$SCALE
mkdir -p "$out/tables"

# once NAME COMMAND...: run it unless it has finished before, and keep what it prints in tables/NAME.txt.
once() {
    local table="$out/tables/$1.txt"
    [ -e "$table" ] && return
    echo "${*:2}" >&2
    "${@:2}" >"$table.partial"
    mv "$table.partial" "$table"
}

# Generation, probes and attention. Training needs no `once`: it resumes, or says that it is finished.
all=()
for seed in $seeds; do
    for grammar in $grammars; do
        runs=() at=$out/${grammar}_$seed
        for variant in abs rel rot pos uni; do
            $train $gpt --grammar $grammar --attention $variant --seed $seed --snapshot_interval $snapshot_interval --out_dir $at/$variant
            runs+=("$at/$variant")
        done
        $train $encoder --grammar $grammar --seed $seed --out_dir $at/encoder
        once probe_${grammar}_$seed $probe --ckpt "${runs[@]}" $at/encoder
        once attention_${grammar}_$seed python attention.py --ckpt "${runs[@]}"
        all+=("${runs[@]}")
    done
done
once "sample_${seeds// /_}" python sample.py --ckpt "${all[@]}" --num_samples $samples

# The probe by layer and by training time, on the hardest grammar; and the model that ships with the code.
deep=$out/${grammar}_${seeds%% *}/rot
once layers $probe --ckpt $deep --layers all --masks full --snapshots true --out_dir $out/layers
once probe_pretrained python probe.py --ckpt pretrained/cfg3b --out_dir $out/pretrained
once attention_pretrained python attention.py --ckpt pretrained/cfg3b --out_dir $out/pretrained

# Embeddings, with the authors' bags.
$train $implicit --bags drawn --out_dir $out/implicit_drawn
$train $implicit --bags disjoint --bag_weights linear --out_dir $out/implicit_linear
once implicit_bags python implicit.py --ckpt $out/implicit_drawn $out/implicit_linear

# Robustness.
runs=("$out/robust_clean")
$train $robust --gamma 0 --out_dir $out/robust_clean
for kind in terminal random_nt fixed_nt; do
    for gamma in 0.1 0.5; do
        $train $robust --perturb $kind --gamma $gamma --out_dir $out/robust_${kind}_$gamma
        runs+=("$out/robust_${kind}_$gamma")
    done
done
once robust python robust.py --ckpt "${runs[@]}"

# A treebank grammar.
if [ -n "${TREES:-}" ]; then
    once english python cfg.py induce --input "$TREES"/*.ptb
    python train.py config/treebank.py --grammar $out/tables/english.txt --out_dir $out/english
    once sample_english python sample.py --ckpt $out/english --num_samples 1000
else
    echo "TREES is not set, so the treebank experiment is left out" >&2
fi
echo "The tables are in $out/tables, and the figures in the other folders of $out." >&2
