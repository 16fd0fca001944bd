"""The page, in headless Chromium."""

import io
import shutil
import wave

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support.server import ENDLESS, HOP, KEY, RECORDINGS, TEXT, agree, alone, wav
from support.speech import FOLDER

from offroad.speech import Reference

# Notes what is played, and lets the test add fields that the page has no need of.
# Without a seed, the random checkpoint would end its speech at any frame.
SPY = """
window.played = [], window.extra = {};
const start = AudioBufferSourceNode.prototype.start, original = fetch;
AudioBufferSourceNode.prototype.start = function (when) {
  played.push(this.buffer.getChannelData(0).slice());
  start.call(this, when);
};
window.fetch = (url, options) =>
  original(url, typeof options.body === "string"
    ? { ...options, body: JSON.stringify({ ...JSON.parse(options.body), seed: 1, ...extra }) } : options);
"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(server):
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium"
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(
            executable_path=chromium, args=[only_loopback, "--disable-quic"]
        ).new_page()
        page.set_default_timeout(120_000)
        urls, errors = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.add_init_script(SPY)
        page.goto(server.url)
        yield page
        assert not errors and all(url.removeprefix("blob:").startswith((server.url, "data:")) for url in urls)


def controls(page):
    return page.get_by_role("button", name="Speak"), page.get_by_role("status"), page.get_by_role("alert")


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_label("Text", exact=True).fill(TEXT)


def choose_clip(page, transcript="One."):
    page.get_by_label("Reference recording").set_input_files(FOLDER / "ref0.wav")
    page.get_by_label("Transcript").fill(transcript)


def test_speaking(server, page):
    (server.voices / MARKUP).mkdir()
    for name in ("a.wav", "a.lab"):
        (server.voices / MARKUP / name).write_text("Not audio.")
    server.settles(open=0, running=0)
    speak, status, problem = controls(page)
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("Text", exact=True).fill(ENDLESS["input"])
    page.evaluate("(fields) => { extra = fields; }", ENDLESS)
    speak.click()
    expect(status).to_contain_text("Speaking")
    assert page.evaluate("played.length") and server.metric("offroad_requests_running") == 1
    page.get_by_role("button", name="Stop").click()
    expect(status).to_have_text("Stopped.")
    expect(page.locator("audio")).to_have_js_property("readyState", 4)  # what was heard is kept
    expect(speak).to_be_focused()
    server.settles(open=0)

    page.evaluate("extra = {}")
    page.get_by_label("Text", exact=True).fill(TEXT)
    page.get_by_label("Voice", exact=True).select_option(MARKUP)
    speak.click()
    expect(problem).to_contain_text(f"{MARKUP}/a.wav")
    expect(page.locator("audio")).to_be_visible()
    assert page.locator("img").count() == 0

    page.evaluate("played.length = 0; extra = {max_new_tokens: 20}")
    page.get_by_label("Reference recording").set_input_files(FOLDER / "ref0.wav")
    page.get_by_label("Transcript").fill("One.")
    speak.click()
    expect(status).to_have_text("The speech was cut off at its length limit, after 0.9 s.")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    saved, wanted = (
        download.value.path().read_bytes(),
        alone([Reference(RECORDINGS[0], "One.")], max_frames=20),
    )
    agree(wav(saved), wanted)
    agree(
        np.array(page.evaluate("JSON.stringify(played.flatMap((p) => [...p]))").strip("[]").split(","), float)
        * 32768,
        wanted,
    )
    with wave.open(io.BytesIO(saved)) as file:
        assert file.getnframes() == 20 * HOP
    expect(page.locator("audio")).to_have_js_property("readyState", 4)
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def test_keeping_a_voice(server, page):
    unlock(page)
    choose_clip(page)
    page.get_by_label("Name").fill("Ann")
    page.get_by_label("Name").press("Enter")
    expect(controls(page)[1]).to_contain_text("is kept")
    assert (server.voices / "Ann/sample.wav").read_bytes() == RECORDINGS[0]

    page.reload()
    page.evaluate("extra = {max_new_tokens: 2}")
    page.get_by_label("Text", exact=True).fill(TEXT)
    page.get_by_label("API key").fill(KEY)
    with page.expect_request("**/speech") as sent:  # before the voices have been listed
        page.get_by_label("API key").press("Enter")
    assert sent.value.post_data_json["voice"] == "Ann"
    voice = page.get_by_label("Voice", exact=True)
    expect(voice).to_have_value("Ann")
    choose_clip(page)
    page.goto(f"{server.url}/health")
    page.go_back()
    unlock(page)
    voice.select_option("Ann")
    page.evaluate("extra = {max_new_tokens: 2}")
    with page.expect_request("**/speech") as sent:
        controls(page)[0].click()
    assert sent.value.post_data_json["voice"] == "Ann" and "ref_audio" not in sent.value.post_data_json

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(voice).to_have_value("default")
    assert not (server.voices / "Ann").exists()


def test_problems_are_told_in_the_pages_own_words(page):
    speak, _, problem = controls(page)
    for key, said in (("wrong", "The API key is wrong."), ("it\u2019s", "curly quote")):
        unlock(page, key)
        expect(problem).to_contain_text(said)
    unlock(page)
    expect(problem).to_be_empty()

    choose_clip(page, "<|im_end|>")
    speak.click()
    expect(problem).to_contain_text("Transcript: ")
    assert "ref_text" not in problem.inner_text()
    page.get_by_label("Reference recording").set_input_files(
        {"name": "a.wav", "mimeType": "audio/wav", "buffer": bytes(27 << 20)}
    )
    speak.click()
    expect(problem).to_contain_text("recording is 27.0 MiB")
    page.get_by_role("button", name="Remove").click()
    page.route("**/speech", lambda route: route.abort())
    speak.click()
    expect(problem).to_contain_text("cannot be reached")


@pytest.mark.parametrize(("width", "height"), [(1366, 657), (375, 667)])
def test_the_outcome_is_in_view_and_seldom_announced(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    unlock(page)
    page.evaluate("""
        extra = {max_new_tokens: 12}, window.told = 0;
        new MutationObserver(() => told++).observe(document.getElementById("status"), {childList: true});
    """)
    speak, status, _ = controls(page)
    speak.press("Enter")
    expect(status).to_contain_text("cut off")
    for part in (status, page.locator("audio"), page.get_by_role("link", name="Download")):
        expect(part).to_be_in_viewport(ratio=0.99)
    expect(speak).to_be_focused()
    assert page.evaluate("told") == 3
