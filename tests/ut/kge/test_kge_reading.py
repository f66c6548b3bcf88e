"""The readers guess nothing in silence, and read a file once, as a stream."""

import gzip
import json
import os
import threading

import pytest

from ms_optim.kge.data.graph import load_graph
from ms_optim.kge.data.numbering import read_dictionary
from ms_optim.kge.saves import store
from tests.kge_support import load, named

ARB, BRC = ("a", "r", "b"), ("b", "r", "c")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_pipe_is_read_whole(encoding, tmp_path):
    triples = [(f"e{n}", "r", f"e{n + 1}") for n in range(3000)]
    data = "".join("\t".join(triple) + "\n" for triple in triples).encode(encoding)
    ours, theirs = os.pipe()

    def feed():
        with open(theirs, "wb") as pipe:
            pipe.write(data)

    threading.Thread(target=feed, daemon=True).start()
    with open(ours):
        graph = load(tmp_path, {}, data_format="raw_udd_hrt", data_files=[f"/dev/fd/{ours}"])
    assert named(graph) == triples


@pytest.mark.parametrize(
    ("text", "expected", "remark"),
    [
        ("a\tr\tb\n# 1 Crush\tby\tGarbage\n#\tisa\tsymbol", [ARB], "line 2, line 3: skipped as a"),
        ("a\tr\tb\n,\t;\t|\n", [ARB], "line 2: skipped as a comment or an empty row"),
        ("s,p,o\na,r,b\ns,p,o\n", [ARB], "line 1, line 3: read as a header: s, p, o"),
        ("a\tr\tb .\nb\tr\tc .\n", [ARB, BRC], "line 1, line 2: the closing dot is left out"),
        ("a,r,b\n" + "# a,r,b\n" * 25, [ARB], "line 21 and 5 more: skipped"),
    ],
)
def test_a_dropped_row_is_reported_with_its_line(text, expected, remark, tmp_path):
    notes = []
    graph = load(tmp_path, {"train.txt": text}, notes)
    assert named(graph) == expected
    assert [note for note in notes if "train.txt, " in note and remark in note], notes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# my own graph, from 2020\n\na\tr\tb\n\t\t\n", [ARB]),
        ("a, r, b\nb, r, c\n", [ARB, BRC]),
        ("a\tr\tInc.\n", [("a", "r", "Inc.")]),
        ("Washington,_D.C. r b\na r b\n", [("Washington,_D.C.", "r", "b"), ARB]),
        ("New York,is in,USA\n", [("New York", "is in", "USA")]),
        ("a r b\nx,y,z r b\n", [ARB, ("x,y,z", "r", "b")]),
        ('a,r,b\n"to",type,from\n', [ARB, ("to", "type", "from")]),
    ],
)
def test_a_plain_file_gets_no_note(text, expected, tmp_path):
    notes = []
    assert named(load(tmp_path, {"train.txt": text}, notes)) == expected
    assert not notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,r,b\nto,type,from\n", "line 2: this looks like another header"),
        ("entity relation entity\na r b\n", "line 1: this looks like a header, but does not say"),
        ("Node,Node,Edge type\na,b,r\n", "line 1: this looks like a header, but does not say"),
        ("a r b\nentity predicate object\n", "line 2: this looks like a header, but does not"),
        ("a\tb\tr\nb\tc\tr\nc\ta\tr\n", "line 1: most relations are also heads"),
        ("head,relation,tail,\nParis, Texas,in,USA\n", "line 2: expected 3 fields .* found 4"),
        ("note;h;r;t;by\n;Paris; Texas;in;USA;\n", "line 2: expected 5 fields .* found 6"),
        ("h,r,t,x,y\na,r,b,,\na,r,Paris, Texas,,\n", "line 3: expected 5 fields .* found 6"),
        ("h,r,t,w\na,r,b,\nb,r,0.5\n", "line 3: expected 4 fields .* found 3"),
        ("head,relation,tail,note\nParis, Texas,in,USA,\n", "line 2: expected 4 fields .* found 5"),
        ("a,r,b\n,r,c,0.5\n", "line 2: expected 3 fields .* found 4"),
        ("\ta\tr\tb\nb\tr\tc\n", "line 2: it is not indented as line 1 is"),
        ('a,r,"b\nb,r,c"\n', "line 1: a quote is never closed"),
        ("a r b\nb\tr\tc d e\n", "line 2: a name holds a tab"),
        ('a r b\nb "" r c\n', "line 2: expected 3 fields .* found 4"),
        ("a\tr\tb\nb\tr\tc .\n", "line 2: some rows end in ' .'"),
        ("x,y,z r b\na r b\n", "line 2: expected 3 fields separated by ',', as line 1 has"),
        ("x,y,z;r;b\na;r;b\n", "line 1: both ',' and ';' could separate the fields"),
    ],
)
def test_a_row_that_can_be_read_in_two_ways_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, {"train.txt": text})


def test_a_header_vouches_for_the_triples_below_it(tmp_path):
    text = "head relation tail\nx only y\n" + "".join(f"e{n} r e{n + 1}\n" for n in range(9))
    assert named(load(tmp_path, {"train.txt": text}))[:2] == [("x", "only", "y"), ("e0", "r", "e1")]
    assert len(load(tmp_path, {"train.txt": "h r t\na b r\nb c r\nc a r\n"}).train) == 3


@pytest.mark.parametrize("header", ["thing link thing", "thing predicate value", "von Art nach"])
def test_an_unknown_header_is_refused_even_if_it_has_an_entitys_name(header, tmp_path):
    part = f"{header}\n" + "".join(f"e{n} r thing\n" for n in range(9))
    with pytest.raises(ValueError, match="line 1: this looks like a header, since no other"):
        load(tmp_path, {"train.txt": part * 2})


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("bee\t1\nant\t0\n", ["ant", "bee"]),
        ("entity,id\nant,0\nbee,1\n", ["ant", "bee"]),
        ("00260881\t0\n00000001\t1\n", ["00260881", "00000001"]),
        ("0\t1\n1\t2\n2\t0\n", ["1", "2", "0"]),
        ("name\tid\n0\t1\n1\t2\n2\t0\n", ["2", "0", "1"]),
    ],
)
def test_a_map_has_its_ids_in_either_column(text, names, tmp_path):
    (tmp_path / "map").write_text(text)
    assert read_dictionary(tmp_path / "map", "entity", None, print).names() == names


def test_a_map_whose_names_could_be_its_ids_needs_a_header(tmp_path):
    (tmp_path / "map").write_text("1\t0\n2\t1\n0\t2\n")
    with pytest.raises(ValueError, match="line 1: either column could be the ids"):
        read_dictionary(tmp_path / "map", "entity", None, print)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("train.txt", {}),
        ("entities.dict", {}),
        ("a.nt", {"data_format": "ntriples", "data_files": ["a.nt"]}),
        ("e", {"data_format": "udd_hrt", "data_files": ["e"] * 3}),
    ],
)
def test_a_huge_line_is_refused_before_it_is_read(name, options, tmp_path):
    cut_off = gzip.compress(b"a" * 2**24)[:-100]  # Reading on would find the damage.
    with pytest.raises(ValueError, match="line 1: expected one row on a line, found over"):
        load(tmp_path, {"train.txt": "a r b", name: cut_off}, **options)


@pytest.mark.parametrize(
    ("text", "count", "remark"),
    [
        ("2\nant\t0\nbee\t1\n", 2, "line 1: read as the count"),
        ("id\tname\n0\tant\n1\tbee\n", 2, "line 1: read as a header"),
        ("ant\n# bee\ncat\n", 2, "line 2: read as a comment"),
        ("ent idx,ent name\n0,ant\n1,bee\n", 3, "line 1: counted as a name, though unlike"),
        ("5\nant\t0\nbee\t1\n", 3, "line 1: counted as a name, though unlike"),
        ("0,ant\n1,bee\n,\n", 3, "line 3: counted as a name, though it looks like an empty row"),
        ("2\n0\n1\n", 3, None),
    ],
)
def test_the_lines_of_a_map_are_counted(text, count, remark, tmp_path):
    notes, options = [], {"data_format": "udd_hrt", "data_files": ["e", "r", "t"]}
    graph = load(tmp_path, {"e": text, "r": "x\n", "t": "0 0 1\n"}, notes, **options)
    assert graph.entity_count == count
    assert [remark in note for note in notes] == [True] * bool(remark)


@pytest.mark.parametrize(
    ("make", "outcome"),
    [
        (lambda: json.dumps([["a", "r", "b"]] * 820_000), "line 1: expected one row on a line"),
        (lambda: json.dumps([["a", "r", "b"]] * 5_000), "line 1: expected 3 fields"),
        (lambda: "a\tr\tb" + "\u0301\u0323" * 100_000, "line 1: a thousand accents"),
        (lambda: "a\tr\té" + " " * 100_000 + "b", 1),
        (lambda: '"a"' + " " * 100_000 + "r b", 1),
        (lambda: 'a,r,"b' + " " * 100_000 + "c", "line 1: a quote is never closed"),
        (lambda: "a,r," + '"' * 100_001, "line 1: a quote is never closed"),
    ],
    ids=["14 MB of JSON", "JSON", "accents", "inner spaces", "padding", "open quote", "quotes"],
)
def test_a_long_line_is_read_or_refused(make, outcome, tmp_path):
    files = {"train.txt": make()}
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            load(tmp_path, files)
    else:
        assert len(load(tmp_path, files).train) == outcome


def load_ntriples(folder, text, notes=None):
    return load(folder, {"a.nt": text}, notes, data_format="ntriples", data_files=["a.nt"])


def test_ntriples_leave_out_literals(tmp_path):
    notes = []
    text = "<urn:a> <urn:likes> <urn:b> .\n<urn:b> <urn:knows> <urn:c> .\n"
    graph = load_ntriples(tmp_path, text + '<urn:a> <urn:name> "Ant hill"@en .\n', notes)
    assert graph.entity_names == ["urn:a", "urn:b", "urn:c"]
    assert graph.relation_names == ["urn:likes", "urn:knows"]
    assert graph.train.tolist() == [[0, 0, 1], [1, 1, 2]]
    assert notes == [f"{tmp_path / 'a.nt'}, line 3: left out, as the object is a literal"]


def test_the_rest_of_the_ntriples_grammar(tmp_path):
    lines = [
        "#comment",
        r"<x:\u00E9#1><x:r>_:b.1.# <x:no> .",
        "\t_:b.1\t<x:r>  <x:é#1> . ",
        r'<x:only> <x:says> "\" . # <x:b>\\"^^<x:string> .',
        r"<x:\U0001F600> <x:r> <x:\uD83D\uDE00>.",
    ]
    graph = load_ntriples(tmp_path, "\r\n".join(lines))
    assert graph.entity_names == ["x:é#1", "_:b.1", "x:😀"]
    assert graph.train.tolist() == [[0, 0, 1], [1, 0, 0], [2, 0, 2]]


@pytest.mark.parametrize(
    "line",
    [
        "<x:a> <x:r> <x:b>",
        "<x:a> <x:r> <x:b> <x:graph> .",
        "<x:a> <x:r> <x:b> . <x:b> <x:r> <x:c> .",
        '<x:a> <x:r> "open .',
        '"a" <x:r> <x:b> .',
        "@prefix x: <urn:x> .",
        r"<x:\uD83D> <x:r> <x:b> .",
        r"<x:\UFFFFFFFF> <x:r> <x:b> .",
        r"<x:\u000A> <x:r> <x:b> .",
    ],
)
def test_what_is_not_ntriples_is_refused(line, tmp_path):
    with pytest.raises(ValueError, match=r"a\.nt, line 2: (expected N-Triples|an escape)"):
        load_ntriples(tmp_path, f"<x:a> <x:r> <x:b> .\n{line}\n")


OPENKE = {
    "entity2id.txt": "3\ncat\t2\nant\t0\nbee\t1\n",
    "relation2id.txt": "1\nlikes\t0\n",
    "train2id.txt": "2\n0 1 0\n1 2 0\n",
}


def test_openke_keeps_names_and_ids(tmp_path):
    graph = load(tmp_path, {**OPENKE, "test2id.txt": "1\r\n2\t0\t0\r\n"}, data_format="openke")
    assert named(graph) == [("ant", "likes", "bee"), ("bee", "likes", "cat")]
    assert (named(graph, "test"), len(graph.valid)) == ([("cat", "likes", "ant")], 0)
    maps = {"entities.tsv": b"0\tant\n1\tbee\n2\tcat\n", "relations.tsv": b"0\tlikes\n"}
    assert store.name_maps(graph) == maps


def test_openke_names_stay_text(tmp_path):
    files = {**OPENKE, "entity2id.txt": '3\n# 1 Crush\t0\n"ant"\t1\n7 2\n'}
    assert load(tmp_path, files, data_format="openke").entity_names == ["# 1 Crush", '"ant"', "7"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train2id.txt": "3\n0 1 0\n"}, "train2id.txt, line 1: the count is 3, but 1 rows"),
        ({"train2id.txt": "0 1 0\n"}, "line 1: expected the number of lines that follow"),
        ({"train2id.txt": "1\n0 0 1\n"}, "line 2: relation id '1' is not an integer from 0 to 0"),
        ({"relation2id.txt": "0\nlikes\t0\n"}, "line 1: the count is 0, but 1 rows"),
        ({"relation2id.txt": "1\n0\tlikes\n"}, "line 2: expected a name and then an id"),
        ({"relation2id.txt": "1\nlikes\n"}, "line 2: expected a name and then an id"),
    ],
)
def test_openke_errors(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, {**OPENKE, **files}, data_format="openke")


def test_flags_that_do_not_fit_the_format(tmp_path):
    with pytest.raises(FileNotFoundError, match="use --format openke"):
        load(tmp_path, OPENKE)
    with pytest.raises(ValueError, match="drop --delimiter"):
        load(tmp_path, OPENKE, data_format="openke", delimiter=",")
    with pytest.raises(FileNotFoundError, match=r"entity2id\.txt is missing"):
        load_graph(tmp_path, "other", print, "openke")


@pytest.mark.parametrize(
    ("edit", "triples", "entities"),
    [
        (lambda text: text.replace("\n", " .\n"), 5216, 135),
        (lambda text: "head\trelation\ttail\tlabel\n" + text.replace("\n", "\t1\n"), 5216, 135),
        (lambda text: "Washington,_D.C. isa entity\n" + text.replace("\t", " "), 5217, 136),
    ],
)
def test_umls_as_people_have_it(edit, triples, entities, data_folder, tmp_path):
    graph = load(tmp_path, {"train.txt": edit((data_folder / "kg/umls/train.txt").read_text())})
    assert (len(graph.train), graph.entity_count) == (triples, entities)


def test_headers_above_public_graphs(data_folder, tmp_path):
    umls, wn18rr = ((data_folder / f"kg/{x}/train.txt").read_text() for x in ("umls", "wn18rr"))
    with pytest.raises(ValueError, match="line 1: this looks like a header"):
        load(tmp_path, {"train.txt": "entity\trelation\tentity\n" + umls})
    graph = load(tmp_path, {"train.txt": "head\trelation\ttail\n" + wn18rr})
    assert named(graph) == [tuple(line.split()) for line in wn18rr.splitlines()]
