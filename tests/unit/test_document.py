import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from autofit.config.diagnostics import refuse_faults
from autofit.config.document import Document
from autofit.config.reading import parse, read_text
from autofit.core.errors import UsageError


def edited(text, keys, value, name="x.yaml"):
    document = Document(Path(name), text)
    document.set(tuple(keys.split(".")), value)
    return document.text


@pytest.mark.parametrize(
    ("before", "keys", "value", "after"),
    [
        ("a: 1e-4  # rate\nb:   32 # big\nc: 'no'\n", "b", 4, "a: 1e-4  # rate\nb:   4 # big\nc: 'no'\n"),
        ("\ufeffb: 32\r\nc: yes\r\n", "b", 4, "\ufeffb: 4\r\nc: yes\r\n"),
        ("\ufeffb: 32\r\n", "d", True, "\ufeffb: 32\r\nd: true\r\n"),
        ("b:\nc: 1", "b", 4, "b: 4\nc: 1"),
        ("c: 1", "b", 4, "c: 1\nb: 4\n"),
        ("# only a comment", "b", 4, "# only a comment\nb: 4\n"),
        ("b: 1\nb: 2\n", "b", 4, "b: 1\nb: 4\n"),
        ("t:\n    b: 1  # x\n\nz: é\n", "t.c", 2, "t:\n    b: 1  # x\n    c: 2\n\nz: é\n"),
        ("b: &n 32\neval: *n\n", "b", 4, "b: 4\neval: 32\n"),
        ("n: &n 32\nb: *n\n", "b", 4, "n: &n 32\nb: 4\n"),
        ("x: &x {b: 8, r: 1e-4}\nt:\n  <<: *x\n", "t.b", 4, "x: &x {b: 8, r: 1e-4}\nt:\n  <<: *x\n  b: 4\n"),
        ("x: &x {b: 8, r: 1e-4}\nt: *x\n", "x.b", 4, "x: &x {b: 4, r: 1e-4}\nt: {b: 8, r: 1e-4}\n"),
        ("p: |+\n  text\n\n", "b", 4, "b: 4\np: |+\n  text\n\n"),
        ("f:\n- a\n- b\nz: 1\n", "f", ["c"], "f: [c]\nz: 1\n"),
        ("i: !include other.yaml\nb: 1\n", "b", 2, "i: !include other.yaml\nb: 2\n"),
        ("b: 1\n", "p", "a: b #c", "b: 1\np: 'a: b #c'\n"),
    ],
)
def test_only_the_tuned_value_changes(before, keys, value, after):
    assert edited(before, keys, value) == after


def test_json_keeps_its_layout_and_its_numbers_as_typed():
    before = '{\r\n\t"lr": 5e8,\r\n\t"zero": {"stage": 2}\r\n}'
    assert edited(before, "zero.stage", 3, "x.JSON") == before.replace("2", "3")
    assert edited(before, "on", True, "x.json") == before.replace("2}", '2},\r\n\t"on": true')


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("x.yaml", b"a: 1\nb: [1, 2\n", "line 2"),
        ("x.yaml", b"a:\n\tb: 1\n", "tabs"),
        ("x.json", '{\n"a": “auto”}'.encode(), "curly"),
        ("x.yaml", "a: 1".encode("utf-16"), "UTF-8"),
        ("x.yaml", b"a: 1\nb: \xe9", "line 2"),
        ("x.yaml", b"- a\n", "mapping"),
        ("x.yaml", "a:\xa01\nb: 2\n".encode(), "non-breaking"),
        ("x.json", b'{"a": 1,\n}', "no comma"),
        ("x.yaml", b"a: 2024-13-45\n", "month"),
        ("x.yaml", b"a: &a [*a]", "contains itself"),
        ("x.yaml", b"a: " + b"[" * 5000, "nested"),
        ("x.json", b'{"a":' * 50000, "nested"),
        ("x.yaml", b"#" * 2**21, "1 MiB"),
        (
            "x.yaml",
            b"k0: &k0 [x]\n" + b"".join(b"k%d: &k%d [*k%d, *k%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "values",
        ),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(tmp_path, name, content, told):
    path = tmp_path / name
    path.write_bytes(content)
    with pytest.raises(UsageError) as refusal:
        refuse_faults(parse(path, read_text(path))[1])
    assert told in f"{refusal.value} {refusal.value.hint}"
    assert name in str(refusal.value)


KEYS = st.sampled_from(["a", "b", "c", "on", "x y"])
SCALARS = st.none() | st.booleans() | st.integers(0, 99) | st.text("ab #:'\"{,\né-", max_size=6)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=8
)
STYLES = {
    "block.yaml": lambda data: yaml.safe_dump(data, sort_keys=False, allow_unicode=True),
    "flow.yaml": lambda data: yaml.safe_dump(data, default_flow_style=True),
    "windows.yaml": lambda data: "\ufeff# note\r\n" + yaml.safe_dump(data, indent=4).replace("\n", "\r\n"),
    "line.json": json.dumps,
    "tabs.json": lambda data: json.dumps(data, indent="\t", ensure_ascii=False),
}


def with_value(data, keys, value):
    mapping = data if isinstance(data, dict) else {}
    return {**mapping, keys[0]: with_value(mapping.get(keys[0]), keys[1:], value)} if keys else value


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.dictionaries(KEYS, VALUES, max_size=4),
    st.lists(KEYS, min_size=1, max_size=3),
    VALUES,
    st.sampled_from(list(STYLES)),
)
def test_an_edit_changes_that_value_and_no_other(data, keys, value, name):
    text = STYLES[name](data)
    load = json.loads if name.endswith("json") else yaml.safe_load
    document = Document(Path(name), text)
    for key, own in data.items():
        document.set((key,), own)
    assert document.text == text

    document.set(tuple(keys), value)
    expected = with_value(data, keys, value)
    assert load(document.text) == expected
    assert name != "windows.yaml" or not re.search(r"(?<!\r)\n", document.text)

    document.remove((keys[0],))
    del expected[keys[0]]
    assert load(document.text) == expected


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.text("ab:-[]{}&*!|>'\"#, \n\t1?<", max_size=24), st.sampled_from(["x.yaml", "x.json"]))
def test_any_text_is_read_as_the_script_would_or_refused(text, name):
    try:
        document = Document(Path(name), text)
    except UsageError as error:
        assert name in str(error)
    else:
        assert "!" in text or document.data == ((json.loads if name.endswith("json") else yaml.safe_load)(text) or {})
