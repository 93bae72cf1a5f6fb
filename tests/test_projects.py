import os

import pytest

from jaxcache_cli.projects import Project, distinct_labels, find_project


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (b'[project]\nname = "net"', "net"),
        (b'\xef\xbb\xbf[project]\r\nname = "net"\r\n', "net"),
        (b'project.name = "net"', "net"),
        (b'[tool.other]\nname = "net"', None),
        (b"[project]\nname = 3", None),
        (b"project = 3", None),
        (b"[project", None),
        (b"\xff\xfe[\x00", None),
    ],
)
def test_the_name(tmp_path, text, name):
    (tmp_path / "pyproject.toml").write_bytes(text)
    (tmp_path / "a/b").mkdir(parents=True)
    assert find_project(str(tmp_path / "a/b")) == (name, str(tmp_path))


def test_the_nearest_marker_wins_through_a_link_and_a_pipe_is_not_read(tmp_path):
    for folder in ("outer/.git", "outer/inner/src", "bare"):
        (tmp_path / folder).mkdir(parents=True)
    os.mkfifo(tmp_path / "outer/inner/pyproject.toml")
    (tmp_path / "link").symlink_to("outer/inner/src")
    found = [find_project(str(tmp_path / start)).path for start in ("link", "outer", "bare")]
    assert found == [str(tmp_path / each) for each in ("outer/inner", "outer", "bare")]


def test_labels_grow_until_they_differ():
    projects = [Project("run", "/x"), *(Project(None, path) for path in ("/a/run", "/a/b/c/d", "/z/b/c/d", "/a/only"))]
    assert list(distinct_labels(projects).values()) == ["run", "a/run", "/a/b/c/d", "/z/b/c/d", "only"]
