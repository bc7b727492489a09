"""The page of one string: what it holds, and what a browser shows of it."""

import json
import os
import re
import shutil

import helpers
import numpy as np
import pytest
import torch
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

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


def opened(browser, folder, address=""):
    browser.get("about:blank")
    browser.get((folder / "view.html").as_uri() + address)
    return browser.find_element("css selector", ".nanocfg[data-shown]")


def wait_for(browser, shown):
    """Until the page shows this token, and perhaps this layer and head."""
    browser.find_element("css selector", f".nanocfg[data-shown='{shown}'], .nanocfg[data-shown^='{shown} ']")


def said(browser, kind):
    return browser.find_element("css selector", f".readout .{kind}").text


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def choose(browser, layer, head):
    for key, number in (("layer", layer), ("head", head)):
        Select(browser.find_element("css selector", f"select.{key}")).select_by_visible_text(str(number))


def token(browser, column):
    return browser.find_element("css selector", ".tokens").find_elements("css selector", "text")[column]


def test_pointing_at_a_token_shows_the_chosen_heads_weights(trained, tmp_path, browser):
    first = page_of(trained, tmp_path, "--string", VALID)["heads"][0]
    assert f"Layer {first['layer']}, head {first['head']} favours" in opened(browser, tmp_path).text

    run = checkpoint.load(trained)
    with torch.no_grad():
        weights = run.gpt.attention_weights(run.vocabulary.pad([run.g.encode(VALID)]))[:, 0]
    for layer, head, column in ((1, 3, 6), (2, 1, 8), (2, 4, 1)):
        choose(browser, layer, head)
        ActionChains(browser).move_to_element(token(browser, column)).perform()
        wait_for(browser, f"{column} {layer} {head}")
        bars = browser.find_elements("css selector", ".weights rect")
        expected = weights[layer - 1, head - 1, column, : column + 1].numpy()
        np.testing.assert_allclose([float(bar.get_attribute("data-weight")) for bar in bars], expected, atol=0.004)
        heights = np.array([float(bar.get_attribute("height")) for bar in bars[1:]])
        np.testing.assert_allclose(heights / 62 * max(0.01, expected[1:].max()), expected[1:], atol=0.01)
        assert said(browser, "which") == f"Token {column} is {VALID.split()[column - 1]}."
    assert said(browser, "ancestors") == "Its ancestors: NT2 A, NT3 C." and "NT3 C" in said(browser, "guesses")


def test_clicks_and_keys_hold_a_token_and_the_address_keeps_it(trained, tmp_path, browser):
    page = page_of(trained, tmp_path, "--string", VALID)
    opened(browser, tmp_path)
    wait_for(browser, 1 + np.argmax(page["kl"]))
    for column in (2, 5):  # a second click holds too
        token(browser, column).click()
        ActionChains(browser).move_to_element(token(browser, 7)).perform()
        wait_for(browser, column)
        assert "It is held" in said(browser, "which") and browser.find_element("css selector", ".cursor.held")
    choose(browser, 1, 2)
    press(browser, Keys.LEFT, Keys.LEFT, Keys.RIGHT)
    wait_for(browser, "4 1 2")
    WebDriverWait(browser, 20).until(lambda _: browser.current_url.endswith("#token=4&layer=1&head=2"))
    before = said(browser, "looks")

    (tmp_path / "other.html").write_text("elsewhere")
    browser.get((tmp_path / "other.html").as_uri())
    for come_back in (browser.back, browser.refresh):
        come_back()
        wait_for(browser, "4 1 2")
        menus = [x.get_attribute("value") for x in browser.find_elements("css selector", "select")]
        assert menus == ["1", "2"] and said(browser, "looks") == before

    press(browser, Keys.ESCAPE)
    ActionChains(browser).move_to_element(token(browser, 7)).perform()
    wait_for(browser, "7 1 2")


@pytest.fixture(scope="module")
def on_json(tmp_path_factory):
    folder = tmp_path_factory.mktemp("json")
    helpers.fit(folder, "--grammar", "json", "--attention", "uni", "--max_iters", 30, "--block_size", 64)
    return folder


def test_the_readout_is_that_of_exact_py_on_many_tokens(on_json, tmp_path, browser, capsys):
    line = '[ 0 , { "a" : [ true ] , "c" : null } , : ]'
    (tmp_path / "in.txt").write_text(line)
    exact.main(["next", "--grammar", "json", "--input", str(tmp_path / "in.txt")])
    true = json.loads(capsys.readouterr().out)
    run = checkpoint.load(on_json)
    (logp,) = judge.log_rows(run, [line])
    assert len(true["columns"]) > 13

    page_of(on_json, tmp_path, "--string", line)
    assert "token 16 of 17 is impossible" in opened(browser, tmp_path).text and "NT2" not in said(browser, "guesses")
    wait_for(browser, 16)
    for column in range(16, 0, -1):
        wait_for(browser, column)
        rows = {"grammar": true["probs"][column - 1], "model": np.exp(logp[column - 1])}
        for who, row in rows.items():
            text = said(browser, f"of-{who}")
            listed = {name: float(p) / 100 for name, p in re.findall(r"(\S+)\s([\d.]+)%", text)}
            assert listed == pytest.approx({name: row[true["columns"].index(name)] for name in listed}, abs=6e-4)
            assert sorted(listed.values()) == pytest.approx(sorted(row)[-len(listed) :], abs=6e-4)
            more = re.search(r"and (\d+) more", text)
            assert len(listed) + (int(more[1]) if more else 0) == np.count_nonzero(row)
            assert not (more and who == "grammar" and column == 16)
        came = true["columns"].index(line.split()[column - 1])
        both = [float(x) / 100 for x in re.findall(r"([\d.]+)%", said(browser, "came"))]
        assert both == pytest.approx([rows["model"][came], rows["grammar"][came]], abs=6e-4)
        press(browser, Keys.LEFT)


def test_a_long_string_in_a_narrow_window(on_json, tmp_path, browser):
    page = page_of(on_json, tmp_path, "--string", "[ " + "true , " * 50 + "0 ]")
    size = browser.get_window_size()
    browser.set_window_size(500, 700)
    try:
        text = opened(browser, tmp_path, "#token=63&layer=1&head=5").text
        assert "31 tokens between token 33 and token 63 (3.3% each)" in text
        assert "holds only the first 63 tokens" in text and "NT2" not in text

        def in_sight(selector):
            code = """const box = document.querySelector(arguments[0]), r = box.getBoundingClientRect();
                return r.left >= 0 && r.right <= innerWidth && box.scrollHeight <= box.clientHeight + 1
                    && document.documentElement.scrollWidth <= innerWidth"""
            return browser.execute_script(code, selector)

        for key, column in ((Keys.RIGHT, 64), (Keys.END, 104), (Keys.HOME, 0), (Keys.RIGHT, 1)):
            press(browser, key)
            wait_for(browser, column)
            assert in_sight(".cursor") and in_sight(".readout") and in_sight("h2")
            assert column != 64 or "past the model's block" in said(browser, "looks")

        strip = browser.find_element("css selector", ".strip")
        worst = 1 + np.argmax(page["kl"])
        offset = ((worst + 0.5) / 105 - 0.5) * strip.size["width"]
        ActionChains(browser).move_to_element_with_offset(strip, round(offset), 0).click().perform()
        wait_for(browser, worst)
        assert in_sight(".cursor")
    finally:
        browser.set_window_size(size["width"], size["height"])


def test_tokens_stay_text_and_a_notebook_holds_two_pages(tmp_path, browser):
    (tmp_path / "g.cfg").write_text("S -> A A\nA -> '</script>' '<b>x' | '<!--' '<b>x' | 'none' 'שלום'", "utf-8")
    helpers.fit(tmp_path / "run", "--grammar", tmp_path / "g.cfg")
    pages = []
    for string in ("</script> <b>x <b>x <!--", "none"):
        page_of(tmp_path / "run", tmp_path, "--string", string)
        pages.append((tmp_path / "view.html").read_text("utf-8"))
    (tmp_path / "view.html").write_text("".join(f"<div>{page}</div>" for page in pages), "utf-8")
    opened(browser, tmp_path)
    first, second = WebDriverWait(browser, 20).until(
        lambda _: len(x := browser.find_elements("css selector", "[data-shown]")) == 2 and x
    )
    assert "token 3 of 4 is impossible" in first.text and "none can end here" in second.text
    marked = first.find_element("xpath", ".//*[@class='impossible']/..")
    assert marked.get_attribute("textContent") == "BOS</script><b>x<b>x<!--end"
    assert second.find_element("css selector", ".of-grammar bdi").text == "שלום"


def test_a_sample_that_drew_a_special_token_is_not_called_valid(trained, tmp_path, browser):
    shutil.copy(trained / "ckpt.pt", tmp_path)
    error = {"cause": "special token or no end", "ended": False, "string": VALID}
    (tmp_path / "sample_errors.jsonl").write_text(json.dumps(error))
    page_of(tmp_path, tmp_path, "--error", 1)
    text = opened(browser, tmp_path).text
    assert "it drew a special token" in text and "An invalid string has none" in text and "are a valid" not in text
    assert said(browser, "which").startswith("Where the sample broke off") and "0% from the grammar" in said(
        browser, "came"
    )


@pytest.mark.parametrize(
    ("grammar", "flags", "string", "reason"),
    [
        ("S -> a S b | c", "--model examples/lstm.py:LSTM", "a a c b b", "LSTM shows no attention weights"),
        ("S -> a b | b", "", "a b", "no level between the root and the tokens, so nothing to read"),
        ("S -> a S | ε", "", "", "The string has no tokens"),
    ],
)
def test_a_panel_that_does_not_apply_says_why(grammar, flags, string, reason, tmp_path, browser):
    (tmp_path / "g.cfg").write_text(grammar, "utf-8")
    helpers.fit(tmp_path, "--grammar", tmp_path / "g.cfg", *flags.split())
    page_of(tmp_path, tmp_path, "--string", string)
    text = opened(browser, tmp_path).text
    assert reason in text and str(tmp_path) in text and all(x in text for x in ("tree", "Attention", "probe reads"))
    assert not re.search("undefined|NaN", text)


def test_with_bags_a_line_is_a_group_of_tokens(tmp_path):
    page = page_of(helpers.fit(tmp_path, "--bags", "overlap").folder, tmp_path)
    assert "with bags" in page["title"] and page["lines"][:3] == ["<eos>", "bag 1", "bag 1 & 2"]
    np.testing.assert_allclose(np.sum(page["grammar"], 1), 1, atol=1e-4)
    assert np.max(page["grammar"], 1).min() > 0.14


def test_none_is_a_token_in_a_prompt(tmp_path, capsys):
    (tmp_path / "g.cfg").write_text("S -> 'none' 'a' | 'a'")
    helpers.fit(tmp_path, "--grammar", tmp_path / "g.cfg")
    sample.main(["--ckpt", str(tmp_path), "--prompt", "none"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["none"] * 10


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
    assert page["title"].endswith("invalid sample 3") and page["ended"] == error["ended"]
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
