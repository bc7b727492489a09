"""The page of one string: what it holds, and what a browser shows of it."""

import json
import os
import re
import shutil

import helpers
import numpy as np
import pytest
import torch

import exact
import sample
import view
from nanocfg import checkpoint, judge

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pixels")]
VALID = "a b b c b c b c"


def page_of(run, folder, *flags):
    view.main([*f"--ckpt {run} --out_dir {folder} --fit_samples 40 --num_samples 10".split(), *map(str, flags)])
    return json.loads(re.search("const page = (.*);", (folder / "view.html").read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
    for flag in f"--headless --disable-gpu --disable-dev-shm-usage --window-size=1200,900 {quiet}".split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.implicitly_wait(20)
        yield driver


def test_pointing_at_a_token_shows_the_chosen_heads_weights(trained, tmp_path, browser):
    from selenium.webdriver import ActionChains
    from selenium.webdriver.support.select import Select

    first = page_of(trained, tmp_path, "--string", VALID)["heads"][0]
    browser.get((tmp_path / "view.html").as_uri())
    browser.find_element("css selector", f"#weights[data-shown='{first['layer']}.{first['head']}']")
    assert f"Layer {first['layer']}, head {first['head']} favours" in browser.find_element("id", "panels").text

    run = checkpoint.load(trained)
    with torch.no_grad():
        weights = run.gpt.attention_weights(run.vocabulary.pad([run.g.encode(VALID)]))[:, 0]
    for layer, head, token in ((1, 3, 6), (2, 1, 8), (2, 4, 1)):
        Select(browser.find_element("id", "layer")).select_by_visible_text(str(layer))
        Select(browser.find_element("id", "head")).select_by_visible_text(str(head))
        browser.find_element("css selector", f"#weights[data-shown='{layer}.{head}']")
        tokens = browser.find_elements("xpath", "//*[@id='weights']/../following-sibling::div[1]/*[2]/*[name()='text']")
        ActionChains(browser).move_to_element(tokens[token]).perform()
        bars = browser.find_elements("css selector", "#weights rect")
        expected = weights[layer - 1, head - 1, token, : token + 1].numpy()
        np.testing.assert_allclose([float(bar.get_attribute("data-weight")) for bar in bars], expected, atol=0.004)
        heights = np.array([float(bar.get_attribute("height")) for bar in bars[1:]])
        np.testing.assert_allclose(heights / 62 * max(0.01, expected[1:].max()), expected[1:], atol=0.01)
        assert browser.find_element("id", "pointed").text.startswith(f"Token {token} is “{VALID.split()[token - 1]}”")


def test_a_terminal_stays_text_and_the_impossible_one_is_marked(tmp_path, browser):
    (tmp_path / "g.cfg").write_text("S -> A A\nA -> '</script>' '<b>x' | '<!--' '<b>x'")
    helpers.fit(tmp_path / "run", "--grammar", tmp_path / "g.cfg")
    page_of(tmp_path / "run", tmp_path, "--string", "</script> <b>x <b>x <!--")
    browser.get((tmp_path / "view.html").as_uri())
    assert "no valid string begins with the first 3" in browser.find_element("id", "verdict").text
    marked = browser.find_element("xpath", "//*[@class='impossible']/..")
    assert marked.get_attribute("textContent") == "BOS</script><b>x<b>x<!--end"


def test_the_page_holds_the_exact_rows_the_models_and_the_tree(trained, tmp_path):
    page = page_of(trained, tmp_path, "--string", VALID, "--layers", "all")
    run = checkpoint.load(trained)
    string = run.g.encode(VALID)
    (true,), (logp,) = exact.next_rows(run.g, [string]), judge.log_rows(run, [string])
    np.testing.assert_allclose(page["grammar"], true, atol=1e-5)
    np.testing.assert_allclose(page["model"], np.exp(logp), atol=1e-5)
    np.testing.assert_allclose(page["kl"], exact.divergence(true, logp), atol=1e-5)
    assert ["".join(page["symbols"][a] for a in level) for level in page["ancestors"]] == ["AAAABBBB", "CCDDDDDD"]
    assert [x["layer"] for x in page["probes"]] == [0, 1, 2] and page["probes"][-1]["read"][-1] == page["ancestors"][-1]
    favour = [head["favour"] for head in page["heads"]]
    assert len(favour) == 8 and favour == sorted(favour, reverse=True)


@pytest.mark.parametrize(("text", "possible"), [("a b b c b", 5), ("a b a a b c", 2), ("", 0)])
def test_a_prefix_or_an_invalid_string_has_the_exact_side_as_far_as_it_goes(text, possible, trained, tmp_path):
    page = page_of(trained, tmp_path, "--string", text)
    assert "tree" not in page and len(page["grammar"]) == possible + 1 and len(page["model"]) == len(text.split()) + 1
    assert [len(level) for level in page["ancestors"]] == [possible] * 2


def test_a_line_of_sample_errors(trained, tmp_path):
    shutil.copy(trained / "ckpt.pt", tmp_path)
    sample.main(f"--ckpt {tmp_path} --num_samples 30 --temperature 3".split())
    error = json.loads((tmp_path / "sample_errors.jsonl").read_text().splitlines()[2])
    page = page_of(tmp_path, tmp_path / "elsewhere", "--error", 3)
    assert page["title"].endswith(error["cause"])
    assert (" ".join(page["tokens"]) or "ε") == error["string"] and len(page["grammar"]) == error["position"]
    assert "has no line 99" in helpers.refusal(view.main, "--ckpt", tmp_path, "--error", 99)
    assert "'z' is not a token" in helpers.refusal(view.main, "--ckpt", trained, "--string", "a z")


def test_a_page_keeps_within_its_limit(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(view, "MAX_WEIGHTS", 3 * 45)  # 45 weights a head
    page = page_of(trained, tmp_path, "--string", VALID)
    assert len(page["heads"]) == 3 and page["allHeads"] == 8


def test_a_model_of_ones_own_on_a_recursive_grammar_has_all_but_attention(tmp_path):
    helpers.fit(tmp_path, "--model", "examples/lstm.py:LSTM", "--grammar", "arithmetic")
    page = page_of(tmp_path, tmp_path, "--figures", "pdf")
    assert {"tree", "probes"} <= page.keys() and "heads" not in page and (tmp_path / "view.pdf").exists()
