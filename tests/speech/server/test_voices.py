"""The folder of voices. Folders laid out as they are here must always open."""

import asyncio
import io
import os
import threading

import httpx
import msgpack
import pytest
import soundfile
from support.server import RECORDINGS, TEXT, agree, alone, encoded, refused, wav

from offroad.speech import Reference
from offroad.speech.server import app, limits, voices
from offroad.speech.server.references import Recordings
from offroad.speech.server.service import Service, Settings


def lay_out(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def upload(server, name, recording=RECORDINGS[0], text="One."):
    fields = {"name": name, "ref_text": text, "consent": "yes"}
    return server.post("/v1/audio/voices", data=fields, files={"audio_sample": ("../a.exe", recording)})


def test_folders_as_people_keep_them(server, tmp_path):
    samples = wav(RECORDINGS[1]) / 32768
    soundfile.write(flac := io.BytesIO(), samples, 44100, format="FLAC")
    m4a = encoded(samples, 44100, "ipod", "aac")
    lay_out(server.voices / "Zoë v1.2", {
        "take 10.v2.FLAC": flac.getvalue(), "take 10.v2.LAB": "Zwei, schön.\r\n".encode("utf-16"),
        "take 2.wav": RECORDINGS[0], "take 2.lab": "One.\n".encode("utf-8-sig"),
        "there/memo.m4a": m4a, "there/memo.lab": "三。".encode(),
        "untranscribed.wav": b"", "orphan.lab": b"No.", "take 2.npy": b"x", "Thumbs.db": b"x", ".DS_Store": b"x",
        "._take 2.wav": b"x", "._take 2.lab": b"x", "__MACOSX/a.wav": b"x", "__MACOSX/a.lab": b"x",
    })  # fmt: skip
    lay_out(tmp_path, {"sample.wav": RECORDINGS[0], "sample.lab": b"One."})
    (server.voices / "linked").symlink_to(tmp_path)
    lay_out(
        server.voices,
        {"README.txt": b"x", "notes/a.txt": b"x", ".offroad-0/a.wav": b"x", ".offroad-0/a.lab": b"x"},
    )
    os.mkfifo(server.voices / "Zoë v1.2/orphan.wav")

    listed = set(server.get("/v1/audio/voices").json()["voices"])
    assert {"default", "Zoë v1.2", "linked"} <= listed and not {"README.txt", "notes", ".offroad-0"} & listed
    one = Reference(RECORDINGS[0], "One.")
    agree(
        server.samples(voice="Zoë v1.2"),
        alone([one, Reference(RECORDINGS[1], "Zwei, schön."), Reference(m4a, "三。")]),
    )
    agree(server.samples(voice="linked"), alone([one]))
    assert server.delete("/v1/audio/voices/linked").is_success and (tmp_path / "sample.wav").exists()
    refused(upload(server, "notes"), 409)
    refused(server.delete("/v1/audio/voices/notes"), 404)


def test_a_broken_voice_names_its_file(server):
    lay_out(
        server.voices,
        {"bad/a.wav": b"x", "bad/a.lab": b"Hi", "cut/a.wav": RECORDINGS[0], "cut/a.lab": b"\xff\x00\x01"},
    )
    refused(server.speak(voice="bad"), 400, "voice", "bad/a.wav")
    refused(server.speak(voice="cut"), 400, "voice", "save it as UTF-8")
    assert str(server.voices) not in server.speak(voice="bad").text


def test_add_replace_and_delete(server):
    assert upload(server, "My voice").json()["voice"]["name"] == "My voice"
    stored = {file.name: file.read_bytes() for file in (server.voices / "My voice").iterdir()}
    assert stored == {"sample.wav": RECORDINGS[0], "sample.lab": b"One."}
    agree(server.samples(voice="My voice"), alone([Reference(RECORDINGS[0], "One.")]))

    webm = encoded(wav(RECORDINGS[1]) / 32768, 48000, "webm", "libopus")
    assert upload(server, "My voice", webm, "Two.").is_success
    refused(upload(server, "My voice", b"x"), 400, "audio_sample")
    refused(upload(server, "My voice", text=" "), 400, "ref_text")
    agree(server.samples(voice="My voice"), alone([Reference(webm, "Two.")]))
    (server.voices / "My voice/sample.lab").write_text("Six.")
    agree(server.samples(voice="My voice"), alone([Reference(webm, "Six.")]))

    assert server.delete("/v1/audio/voices/My voice").is_success
    refused(server.speak(voice="My voice"), 400, "voice")
    refused(server.delete("/v1/audio/voices/My voice"), 404)
    for name in ("../x", "a/b", "..", "", " a", "a\n", "x" * 256):
        refused(upload(server, name), 400, "name")
    refused(server.delete("/v1/audio/voices/..%2Fvoices"), 400, "name")
    assert not list(server.voices.glob(".offroad-??*")) and not (server.voices.parent / "x").exists()


def test_stock_names_select_the_default(server):
    assert upload(server, "default").is_success
    try:
        for voice in (None, "alloy"):
            agree(server.samples(voice=voice), alone([Reference(RECORDINGS[0], "One.")]))
    finally:
        server.delete("/v1/audio/voices/default")


def test_a_stock_name_never_hides_a_broken_voice(server, tmp_path):
    lay_out(server.voices, {"echo/a.wav": RECORDINGS[0], "echo/a.txt": b"One."})
    refused(server.speak(voice="echo"), 400, "voice", "echo/a.wav has no transcript: put it in a.lab")
    (server.voices / "sage").symlink_to(tmp_path / "unmounted")
    refused(server.speak(voice="sage"), 400, "voice", "cannot be read")
    (server.voices / "onyx").mkdir()  # as Fish's server leaves it
    agree(server.samples(voice="onyx"), alone())


def test_renaming_a_link_overwrites_nothing(server, tmp_path):
    for name in ("link1", "link2"):
        lay_out(tmp_path, {f"{name}/a.wav": RECORDINGS[0], f"{name}/a.lab": name.encode()})
        (server.voices / name).symlink_to(tmp_path / name)
    lay_out(server.voices, {"LICENSE": b"x", "folder/a.txt": b"x"})
    (server.voices / "empty").mkdir()

    def rename(name):
        return server.post(
            "/v1/references/update", json={"old_reference_id": "link1", "new_reference_id": name}
        )

    for taken in ("link2", "LICENSE", "folder"):
        refused(rename(taken), 409)
    assert rename("empty").is_success and (server.voices / "empty/a.lab").read_text() == "link1"


def test_a_form_is_never_misread(server):
    twice = [("audio_sample", recording) for recording in RECORDINGS]
    response = server.post("/v1/audio/voices", data={"name": "form", "ref_text": "One."}, files=twice)
    refused(response, 400, "audio_sample", "more than once")
    refused(upload(server, "form", text="Раз.".encode("cp1251")), 400, "ref_text", "UTF-8")
    assert upload(server, "form", text="Раз.").is_success
    assert (server.voices / "form/sample.lab").read_text("utf-8") == "Раз."


def test_the_folder_may_be_removed(tmp_path):
    store = voices.Voices(tmp_path / "voices", Recordings())
    (tmp_path / "voices").rmdir()
    assert store.names() == [] and store.load("a") is None
    store.add("a", RECORDINGS[0], Reference(RECORDINGS[0], "One."), False)
    assert store.names() == ["a"]


@pytest.mark.parametrize(
    ("path", "fields", "file"),
    [
        ("/v1/audio/voices", {"name": "a", "ref_text": "One."}, "audio_sample"),
        ("/v1/references/add", {"id": "a", "text": "One."}, "audio"),
    ],
)
def test_uploads_that_wait_to_be_stored_are_bounded(tmp_path, monkeypatch, path, fields, file):
    monkeypatch.setattr(limits, "ARRIVING_BYTES", 300_000)
    service = Service(Settings("model", 1, 1, 100, tmp_path, None))
    storing, go_on = threading.Event(), threading.Event()
    service.add_voice = lambda *_: storing.set() or go_on.wait(120)

    async def three_uploads():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app.create(service))) as client:

            def post():
                return client.post(f"http://127.0.0.1{path}", data=fields, files={file: bytes(200_000)})

            first = asyncio.create_task(post())
            await asyncio.to_thread(storing.wait, 60)
            second = await post()
            go_on.set()
            return [response.status_code for response in (await first, second, await post())]

    assert asyncio.run(three_uploads()) == [200, 503, 200]


def test_an_unforeseen_failure_says_that_the_connection_closes(tmp_path):
    service = Service(Settings("model", 1, 1, 100, tmp_path, None))
    service.voices = None
    transport = httpx.ASGITransport(app.create(service), raise_app_exceptions=False)
    response = asyncio.run(httpx.AsyncClient(transport=transport).get("http://127.0.0.1/v1/audio/voices"))
    refused(response, 500)
    assert response.headers["connection"] == "close"


def test_fish_routes(server):
    (server.voices / "ann").mkdir()  # as Fish's server leaves it
    addition = {"data": {"id": "ann", "text": "One."}, "files": {"audio": RECORDINGS[0]}}
    assert msgpack.unpackb(server.post("/v1/references/add", **addition).content)["reference_id"] == "ann"
    refused(server.post("/v1/references/add", **addition), 409)
    assert server.post(
        "/v1/references/update", json={"old_reference_id": "ann", "new_reference_id": "bo"}
    ).is_success
    listed = server.get("/v1/references/list?format=json").json()["reference_ids"]
    assert "bo" in listed and "ann" not in listed
    asked = {"text": TEXT, "seed": 1, "max_new_tokens": 6, "references": [{"audio": "", "text": "Loses."}]}
    spoken = server.post("/v1/tts", json=asked | {"reference_id": "bo"})
    agree(wav(spoken.content), alone([Reference(RECORDINGS[0], "One.")]))
    assert server.request("DELETE", "/v1/references/delete", json={"reference_id": "bo"}).is_success
    assert not (server.voices / "bo").exists()


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_reader_never_sees_half_of_a_replacement(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(voices, "_exchange", lambda *_: False)
    writer, reader = voices.Voices(tmp_path, Recordings()), voices.Voices(tmp_path, Recordings())
    versions = [Reference(data, f"Number {n}.") for n, data in enumerate(RECORDINGS)]
    writer.add("a", RECORDINGS[0], versions[0], True)
    contents, replaced = voices._contents, threading.Event()

    def replacing(path, most):  # between the transcript and the recording
        if path.suffix == ".wav" and not replaced.is_set():
            replaced.set()
            writer.add("a", RECORDINGS[1], versions[1], True)
        return contents(path, most)

    monkeypatch.setattr(voices, "_contents", replacing)
    (found,) = reader.load("a")
    assert (found.text, found._digest) == (versions[1].text, versions[1]._digest)
    assert os.listdir(tmp_path) == ["a"]


def test_replacing_a_voice_keeps_the_folders_other_files(tmp_path):
    others = {"sample.flac": b"a master with no transcript", "notes.txt": b"notes", "old/.hidden": b"x"}
    for name, data in (others | {"a.wav": RECORDINGS[0], "a.lab": b"One."}).items():
        (tmp_path / "ann" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "ann" / name).write_bytes(data)
    voices.Voices(tmp_path, Recordings()).add("ann", RECORDINGS[1], Reference(RECORDINGS[1], "Two."), True)
    files = (file for file in tmp_path.rglob("*") if file.is_file())
    kept = {file.relative_to(tmp_path / "ann").as_posix(): file.read_bytes() for file in files}
    assert kept == others | {"sample-2.wav": RECORDINGS[1], "sample-2.lab": b"Two."}


@pytest.mark.parametrize(("stored", "asked"), [("Zo\u00eb", "Zoe\u0308"), ("Zoe\u0308", "Zo\u00eb")])
def test_a_name_matches_in_either_normal_form(tmp_path, stored, asked):
    lay_out(tmp_path, {f"{stored}/a.wav": RECORDINGS[0], f"{stored}/a.lab": b"One."})
    folder = voices.Voices(tmp_path, Recordings())
    assert [each.text for each in folder.load(asked)] == ["One."]
    folder.delete(asked)
    assert folder.names() == []
