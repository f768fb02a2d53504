"""Files of labels, in the forms that people have."""

import json
import re
from pathlib import Path

import pytest

from tflite_gpu_ops.tools.data.labels import fitted_labels

from .test_cli_run import LABELS, MODEL, SEVEN

NAMES = LABELS.read_text().split()
BY_NAME = sorted(enumerate(NAMES), key=lambda pair: pair[1])  # so that no line is at its class's place


def table(row, header="", first=0):
    return header + "\n".join(row.format(n=number + first, name=name) for number, name in BY_NAME)


ROWS = (
    *("{n}  {name}", "{n},{name}", "{n}\t{name}", "{n}: {name}", "{n}. {name}", "{n} - {name}", "{n:03} {name}"),
    *('"{n}","{name}"', "{n}: '{name}',", "{n};{name};;", "{n} | {name}", "{n} -> {name}"),
    *("{name},{n}", '"{name}";"{n}"', "{name} {n}", "{name}\t{n}", "{name} = {n}", "'{name}': {n},", "{name} => {n}"),
    *("{name} ({n})", "{name}[{n}]", "{name} #{n}", "[{n}] {name}", "({n}) {name}", "#{n}: {name}"),
    *("{n}_{name}", "{n}.{name}", "{n}-{name}", "{n}){name}"),
)
FORMS = [
    *map(table, ROWS),
    table("{n} {name}", first=1),
    table("{name},{n}", first=1),
    table("{n};{name}", "Digits\nID;Name\n") + "\n;\n",
    table("{n}: {name}", "labels:\n"),
    table("{name},{n}", "word,value\n"),
    table("{n},/m/0{n}x,{name}", "index,mid,display_name\n"),
    table("4{n},{name},{n}.0", "count,label,class_id\n"),
    table("  {n}: {name}", "task: classify\nimgsz:\n- 8\n- 8\nnames:\n"),
    "{" + table("{n}: '{name}',") + "}",
    "# digits\nLABELS = " + repr(dict(BY_NAME)),
    json.dumps(dict(BY_NAME), indent=1),
    json.dumps({name: number for number, name in BY_NAME}, indent=1),
    json.dumps({"model_type": "vit", "id2label": dict(BY_NAME)}),
    json.dumps(NAMES, indent=0),
    repr(NAMES),
    f"nc: 10\nnames: [{', '.join(NAMES)}]",
    ", ".join(NAMES),
    *("\n".join(form.format(name) for name in NAMES) for form in ('"{}"', "'{}',", "{},,", "- {}", " {}\r\n\r")),
]


@pytest.mark.parametrize("text", FORMS, ids=lambda text: repr(text[:24]))
def test_each_form_gives_the_same_names(text):
    assert fitted_labels(text, "labels", 10, None) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        [f"{n} people" for n in range(10)],
        ["1 person", "2 people", "3 people", "4 or more"],
        ["nobody", "1 cat", "2 dogs"],
        ["5 stars", "4 stars", "3 stars", "2 stars", "1 star"],
        ["1 cent", "2 euros", "50 pence"],
        ["1 cent", "1 euro", "2 pounds"],
        ["20 km/h", "30 mph", "stop"],
        ["Class 2", "Class 1", "Class 0"],
        ["Boeing 747", "Airbus 380", "Saab 1"],
        ["0-9", "10-19", "20+"],
        ["0 - 9", "10 - 19", "20 - 29"],
        ["7", "5", "3"],
        ["0_cat", "1_dog"],
        ["2-door", "1-door", "3-door"],
        ["Room (2)", "Room (1)"],
        ["cat (120)", "dog (95)"],
        sorted(f"{number}_{letter}" for number, letter in enumerate("abcdefghijk")),
        ["[PAD]", "a", "[UNK]"],
        ["{", "a", "}"],
        ["[", "a", "]"],
        ['"', "'", ",", ";", "a"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
    ],
    ids=lambda names: names[0],
)
def test_lines_that_only_look_like_another_form(names):
    assert fitted_labels("\n".join(names), "labels", len(names), None) == names


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('0,"zero"\n2,"two"', ["zero", "class 1", "two"]),
        ("2,7 people\n0,5 people\n1,6 people", ["5 people", "6 people", "7 people"]),
        ("0 Class 1\n1 Class 2", ["Class 1", "Class 2"]),
        ("1,goldfish, carp\n0,tench", ["tench", "goldfish, carp"]),
        ('{"1": ["n02", "b"], "0": ["n01", "a"]}', ["n01 a", "n02 b"]),
        ('{"5": 1, "9": 0}', ["9", "5"]),
        ("names: [yes, no, 007]", ["yes", "no", "007"]),
    ],
)
def test_other_files(text, names):
    assert fitted_labels(text, "labels", len(names), None) == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("b,1\na,0\nc,1", "gives the number 1 to 2 names"),
        ("2,c\nb\n0,a", "most lines have a class number, but not 'b'"),
        ("2 c\n0 a\nb", "most lines have a class number, but not 'b'"),
        ("b,1\na,0\nc,7", "names class 7"),
        ("{2: 'c',\n0: 'a',\n1: 'b'", "not whole Python, JSON or YAML"),
        ("pair: &pair [a, b]\nnames: {0: *pair, 1: *pair, 2: c}", "YAML alias"),
        ('{"a": "x", "b": "y", "c": "z"}', "neither a list of names"),
        ("", "has 0 labels"),
    ],
)
def test_what_cannot_be_known_is_refused(text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        fitted_labels(text, "labels", 3, None)


def test_a_file_from_a_spreadsheet(command):
    Path("labels.csv").write_bytes(table('"{name}",{n}\r', "\ufeffname,id\r\n").encode())
    assert "seven.png: seven (class 7" in command("run", MODEL, SEVEN, "--labels", "labels.csv").out
