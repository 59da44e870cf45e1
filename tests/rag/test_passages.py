import os
import unicodedata

import pytest

from weaver.errors import WeaverError
from weaver.rag import passages
from weaver.rag.passages import Folder, Passage, split

NOTE = "# 날씨\n\n서울은 오늘 비가 옵니다.\n내일은 맑습니다.\n"
CLEAN = [Passage(NOTE.strip(), "note.md", 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, encoding, newline, form):
    (tmp_path / "note.md").write_text(unicodedata.normalize(form, NOTE), encoding, newline=newline)
    assert Folder(tmp_path).passages() == CLEAN


@pytest.mark.parametrize("encoding", ["cp949", "utf-16-le", "utf-16-be", "iso2022_kr"])
def test_an_undeclared_encoding_is_named_by_the_user_and_never_guessed(tmp_path, encoding):
    (tmp_path / "note.md").write_text(NOTE, encoding)
    with pytest.raises(WeaverError, match=r"note\.md is not UTF-8.*--encoding"):
        Folder(tmp_path).passages()
    (tmp_path / "other.txt").write_text("부산", "utf-8")
    assert Folder(tmp_path, encoding).passages() == [*CLEAN, Passage("부산", "other.txt", 1)]


@pytest.mark.parametrize("encoding", ["klingon", "hex", "rot13"])
def test_an_unknown_encoding_is_refused(mistake, tmp_path, encoding):
    (file := tmp_path / "note.md").write_text(NOTE, "cp949")
    for command in ["ask", "--docs", tmp_path], ["demo", "--questions", file]:
        assert "no text encoding named" in mistake(*command, "--encoding", encoding)


@pytest.mark.parametrize("sentence", ["A plain sentence, number {}.", "서울은 오늘 {}도입니다."])
def test_splitting_loses_nothing_and_knows_the_lines(sentence):
    lines = [sentence.format(number) if number % 7 else "" for number in range(1, 300)]
    pieces = split("\n".join(lines), "a.txt")
    assert " ".join(piece.text for piece in pieces).split() == " ".join(lines).split()
    assert all(piece.text.startswith(lines[piece.line - 1]) for piece in pieces)
    assert max(passages.estimate(piece.text) for piece in pieces) < 256


def test_a_heading_stays_with_its_text():
    first = split("# Leave\n\n" + "Everyone gets some. " * 50, "a.md")[0]
    assert first.text.startswith("# Leave\n\nEveryone")


def test_only_visible_text_files_are_read(tmp_path, caplog):
    for name in ("sub/A.MD", "b.txt", ".git/c.txt", "._b.txt", "d.pdf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "empty.md").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.md").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.txt")
    assert [passage.source for passage in Folder(tmp_path).passages()] == ["b.txt", "sub/A.MD"]
    assert "broken.md" in caplog.text


def test_the_limits_and_an_empty_folder(tmp_path, monkeypatch):
    with pytest.raises(WeaverError, match="has no text"):
        Folder(tmp_path).passages()
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(passages.MAX_FILE_BYTES + 1)
    with pytest.raises(WeaverError, match=r"huge\.txt is larger than the limit of 32 MiB"):
        Folder(tmp_path).passages()
    monkeypatch.setattr(passages, "MAX_FILES", 0)
    with pytest.raises(WeaverError, match="more than the limit"):
        Folder(tmp_path).passages()


def test_utf_16_that_is_also_valid_utf_8_is_not_misread(tmp_path):
    (tmp_path / "note.txt").write_text("Приветмир", "utf-16-le")
    with pytest.raises(WeaverError, match="is not UTF-8"):
        Folder(tmp_path).passages()
    for named in ("utf-16-le", "utf-16"):
        assert [each.text for each in Folder(tmp_path, named).passages()] == ["Приветмир"]
