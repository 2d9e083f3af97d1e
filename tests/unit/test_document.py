import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from autofit.cli.main import main
from autofit.config.diagnostics import Diagnostic, refuse_faults, unknown_keys
from autofit.config.document import Document
from autofit.config.reading import parse, read_text
from autofit.config.refs import KeyRef
from autofit.core.errors import UsageError
from autofit.core.facts import Facts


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


def chain(first, link, count):
    """Each anchor is made from the one before it."""
    return f"k0: &k0 {first}\n" + "".join(f"k{n + 1}: &k{n + 1} {link.replace('@', f'*k{n}')}\n" for n in range(count))


# Each with its text, and what its error says.
EXCESSES = {
    "lists 3,000 deep": (chain("[x]", "[@]", 3000), "line 64: with its aliases written out, it is nested more than 64"),
    "mappings 600 deep": (chain("{}", "{a: @}", 600), "aliases written out, it is nested more than 64"),
    "merges 3,000 deep": (chain("{a: 1}", "{<<: @}", 3000), "aliases written out, it is nested more than 64"),
    "doubled lists": (chain("[x]", "[@, @]", 40), "aliases written out, it holds more than 200,000 values"),
    "doubled merges": (chain("{a: 1}", "{<<: [@, @]}", 40), "aliases written out, it holds more than"),
    "a string repeated": (f"s: &s {'x' * 20000}\nl: [{'*s, ' * 1000}]", "line 2: with its aliases written out, it hol"),
    "a long key above many": (f"? {'k' * 20000}\n: [{'1, ' * 1000}]", ": it holds more than 4,000,000 characters"),
    "a key repeated": ("seed: 1\n" * 4000, "line 4000: seed is set 4,000 times"),
    "a merge key repeated": ("a: &a {b: 1}\nc:\n" + "  <<: *a\n" * 400, "line 402: << is set 400 times"),
    "a long number": (f"seed: 0x{'f' * 5000}", "line 1: a number has 5,002 digits"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_yaml_that_stands_for_too_much_is_refused_with_its_line(name):
    text, told = EXCESSES[name]
    with pytest.raises(UsageError, match=r"^x\.yaml, line \d+: ") as refusal:
        Document(Path("x.yaml"), text)
    assert told in str(refusal.value)


@pytest.mark.parametrize("verb", ["launch", "tune", "plan", "explain log"])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("x.yaml", "t.py --config x.yaml"),
        ("x.yaml", "--config_file x.yaml t.py"),
        ("x.json", "t.py --deepspeed x.json"),
        ("autofit.yaml", "t.py"),
    ],
)
def test_each_command_names_the_config_that_it_refuses(desk, capsys, verb, name, words):
    desk.file("log", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0")
    is_json = name.endswith(".json")
    desk.file(name, "{" + ",".join(['"a": 1'] * 400) + "}" if is_json else chain("{}", "{a: @}", 600))
    status = main([*verb.split(), "--", "accelerate", "launch", *words.split()])
    assert status == (0 if verb == "explain log" and name != "autofit.yaml" else 2)  # the log still has its answer
    told = "line 1: a is set 400 times" if is_json else "line 65: with its aliases written out"
    assert f"{name}, {told}" in " ".join("".join(capsys.readouterr()).split())


def test_an_included_config_that_stands_for_too_much_is_passed_over(desk):
    """It is read only for secrets, and nothing shows that the script opens it."""
    desk.file("base.yaml", chain("{}", "{a: @}", 600))
    desk.file("x.yaml", "include: base.yaml\nper_device_train_batch_size: 4\n")
    assert desk.job("python t.py --config x.yaml").stated()["micro_batch"] == 4


def test_aliases_and_repeats_of_a_usual_config_are_taken():
    document = Document(Path("x.yaml"), chain("{a: 1}", "{<<: @}", 30) + "b: 1\r\nb: 2\rb: 3\n")
    assert (document.get(("k30", "a")), document.line_of(("b",))) == (1, 34)
    assert list(document.repeated_keys()) == [("b", 32, 33), ("b", 33, 34)]


@pytest.mark.parametrize("consequence", [None, "ignores it"])
def test_hundreds_of_unknown_keys_are_told_at_once(consequence):
    document = Document(Path("x.yaml"), "seed: 1\n" + "".join(f"seed{n}: 1\n" for n in range(400)))
    refs = {key: KeyRef(document, (key,)) for key in document.data}
    (told,) = unknown_keys(refs, {"seed"}, "TRL", consequence)
    assert told.message == "x.yaml, line 2: the installed TRL does not take seed0, nor 399 other keys"
    assert told.is_fault is (consequence is None)


def test_a_setting_is_found_without_going_through_the_others(desk, monkeypatch):
    desk.file("x.yaml", "".join(f"part{n}: {{key-{n}: {n}}}\n" for n in range(300)))
    script = desk.job("python t.py --config x.yaml").opened(Facts()).script
    walks = []
    mappings = Document.mappings
    monkeypatch.setattr(Document, "mappings", lambda *arguments: walks.append(1) or mappings(*arguments))
    assert [script.number(f"key_{n}") for n in range(300)] == list(range(300))
    assert len(walks) <= 1
    script.find("key_7").clear()
    script.configs[0].set(("key_7",), 70)
    assert script.get("key_7") == 70


def test_only_the_first_of_many_faults_are_listed():
    with pytest.raises(UsageError) as refusal:
        refuse_faults([Diagnostic(f"fault {n}", "mend it.") for n in range(2000)])
    assert str(refusal.value).startswith("the job has 2,000 faults\nfault 0\n")
    assert str(refusal.value).endswith("fault 19\n  cure: mend it.\nand 1,980 more")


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
