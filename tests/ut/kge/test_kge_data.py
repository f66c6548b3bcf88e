"""Reading and downloading."""

import gzip
import hashlib
import http.server
import io
import itertools
import threading
import unicodedata
import zipfile

import pytest

from ms_optim.kge.data.graph import load_graph
from ms_optim.kge.saves import store
from tests.kge_support import load, moments_of, named, write

TRIPLES = [("Zoë", "knows", "北京"), ("007", "likes", "New York"), ("北京", "knows", "007")]
CLEAN = "".join("\t".join(triple) + "\n" for triple in TRIPLES)


@pytest.fixture(autouse=True)
def no_real_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("MS_OPTIM_KGE_URL", (tmp_path / "no mirror").as_uri())


VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "bom on each line": "".join("\ufeff" + line for line in CLEAN.splitlines(True)),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n\t\t\n"),
    "comment": "# from 2020\n" + CLEAN,
    "header": "head\trelation\ttail\n" + CLEAN,
    "repeated header": "".join("s\tp\to\n" + line for line in CLEAN.splitlines(True)),
    "header in another order": "Source ID,Target ID,Edge Type\n"
    + "".join(f"{h},{t},{r}\n" for h, r, t in TRIPLES),
    "more columns": ",head,weight,relation,tail,remarks\n"
    + "".join(f"7,{h},0.5,{r},{t},\n" for h, r, t in TRIPLES),
    "a label column": "head\trelation\ttail\tlabel\n" + CLEAN.replace("\n", "\t1\n"),
    "columns with loose titles": "source,head_type,head,relation,tail,tail_type,end\n"
    + "".join(f"web,x,{h},{r},{t},y,2020\n" for h, r, t in TRIPLES),
    "closing dots": CLEAN.replace("\n", " .\n"),
    "no-break space": CLEAN.replace(" ", "\u00a0"),
    "indented": "".join("\t" + line for line in CLEAN.splitlines(True)),
    "commas": CLEAN.replace("\t", ","),
    "semicolons": "sep=;\n" + CLEAN.replace("\t", ";"),
    "padded": CLEAN.replace("\t", " \t\u00a0").replace("\n", "\t\n"),
    "quoted": "".join(", ".join(f'"{name}"' for name in triple) + "\n" for triple in TRIPLES),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_variants_load_as_the_clean_file(content, tmp_path):
    graph = load(tmp_path, {"train.txt": content})
    assert graph.entity_names == ["Zoë", "北京", "007", "New York"]
    assert named(graph) == TRIPLES


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('"a, b",r,"say ""hi"""', ("a, b", "r", 'say "hi"')),
        ('"Weird_Al"_Y\tr\t12"', ('"Weird_Al"_Y', "r", '12"')),
        ("a,b\tr\tc,d", ("a,b", "r", "c,d")),
        ("a,b;r;c", ("a,b", "r", "c")),
        ('"a, b" , r,"Weird"_Al', ("a, b", "r", '"Weird"_Al')),
        ("C:\\a\tr\tb\\", ("C:\\a", "r", "b\\")),
        ('"# 1 Crush"\tby\tGarbage', ("# 1 Crush", "by", "Garbage")),
        ("Washington,_D.C. isa entity", ("Washington,_D.C.", "isa", "entity")),
        pytest.param("a\tr\t" + "b" * 200_000, ("a", "r", "b" * 200_000), id="long"),
        ("a  r b", ("a", "r", "b")),
        ("#tag\tr\tNA", ("#tag", "r", "NA")),
    ],
)
def test_awkward_names_survive_and_their_maps_read_back(line, expected, tmp_path):
    graph = load(tmp_path, {"train.txt": line})
    assert named(graph) == [expected]
    maps = {name.replace("tsv", "dict"): text for name, text in store.name_maps(graph).items()}
    assert named(load(tmp_path, maps)) == [expected]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.txt": CLEAN + "\na\tb\n"}, r"train.txt, line 5: expected 3 fields .* found 2"),
        ({"train.txt": "a\tb\tc\td\n"}, r"train.txt, line 1: expected 3 fields .* found 4"),
        ({"train.txt": CLEAN + "a,b,c\n"}, r"line 4: expected 3 fields separated by '\\t'"),
        ({"train.txt": "w,h,r,t\na,b,c\n"}, "line 2: expected 4 fields .* found 3"),
        ({"train.txt": "h,r,t,w\n,b,c,1\n"}, "line 2: field 1 is empty"),
        ({"train.txt": "a\t\tc\n"}, "line 1: field 2 is empty"),
        ({"train.txt": b"a\tb\tc\nZo\xeb\tb\tc\n"}, "line 2: byte 0xeb is not UTF-8"),
        ({"train.txt": CLEAN + "\0" * 9}, "line 4: a NUL character"),
        ({"train.txt": gzip.compress(CLEAN.encode())[:-5]}, "is a damaged gzip file"),
        ({"train.txt": "New York, USA\n"}, "line 1: expected 3 fields separated by ',', found 2"),
        ({"train.txt": "My own graph\n" + CLEAN}, "line 2: .* If line 1 is a title"),
        ({"train.txt": "3\n" + CLEAN}, "line 1: .* use --format openke"),
        ({"train.txt": "<a> <r> <b> .\n"}, "line 1: .* use --format ntriples"),
        ({"train.txt": "from,to,type,label\n"}, "line 1: both 'type' and 'label' could be the rel"),
        ({"train.txt": "\n"}, "train.txt holds no triples"),
        ({"train.txt": "drug\teffect\tgene\n" + CLEAN * 4}, "line 1: this looks like a header"),
        ({"entities.dict": "0\tZoë\n"}, "train.txt, line 1: entity '北京' is not in .*dict"),
        ({"entities.dict": "0\ta\n0\tb\n"}, "entities.dict, line 2: id 0 is already on line 1"),
        ({"entities.dict": "0\ta\n1\ta\n"}, "line 2: 'a' is already on line 1"),
        ({"entities.dict": "1\ta\n2\tb\n"}, "line 2: id 2 is out of range"),
        ({"relations.dict": "knows\tr\n"}, "line 1: expected an id and then a name"),
        ({"relations.dict": "knows\t0\nlikes\tr\n"}, "line 2: expected a name and then an id"),
    ],
)
def test_errors_name_file_line_and_cause(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, {"train.txt": CLEAN, **files})


def test_dictionaries_fix_the_ids(tmp_path):
    files = {
        "train.txt": CLEAN,
        "entities.dict": "\ufeffid\tname\r\n4\tZoë\r\n0\t007\r\n"
        "1\tunused\r\n2\t北京\r\n3\tNew York\r\n",
        "relations.dict": "0\tlikes\n1\tknows\n",
    }
    graph = load(tmp_path, files)
    assert graph.train.tolist() == [[4, 1, 2], [0, 0, 3], [2, 1, 0]]
    assert (graph.entity_count, named(graph)) == (5, TRIPLES)


def test_names_that_are_never_trained_are_reported(tmp_path):
    notes = []
    graph = load(tmp_path, {"train.txt": CLEAN, "test.txt": CLEAN + "Zoë\tknows\tnew\n"}, notes)
    assert graph.entity_count == 5
    (text,) = notes
    assert "entities that appear in the test split but never in train: 1 ('new')" in text


@pytest.mark.parametrize("order", ["".join(each) for each in itertools.permutations("hrt")])
def test_user_defined_names_in_any_order(order, tmp_path):
    rows = [dict(zip("hrt", triple)) for triple in TRIPLES]
    text = "".join("::".join(row[column] for column in order) + "\n" for row in rows)
    options = {"data_format": f"raw_udd_{order}", "data_files": ["a", "a"], "delimiter": "::"}
    graph = load(tmp_path, {"a": text}, **options)
    assert graph.entity_names == ["Zoë", "北京", "007", "New York"]
    assert named(graph) == named(graph, "valid") == TRIPLES
    assert not len(graph.test)


def test_user_defined_ids_are_range_checked(tmp_path):
    options = {"data_format": "udd_htr", "data_files": ["e", "r", "t"]}
    graph = load(tmp_path, {"e": "a\nb\nc\n\n", "r": "x\n", "t": "2\t1\t0\n"}, **options)
    assert (graph.entity_count, graph.relation_count, graph.train.tolist()) == (3, 1, [[2, 0, 1]])
    for wrong in ("3", "-1", "1.5", "b"):
        with pytest.raises(ValueError, match=f"line 1: entity id '{wrong}' is not .* 0 to 2"):
            load(tmp_path, {"t": f"0\t{wrong}\t0\n"}, **options)


def test_freebase_layout(tmp_path):
    files = {"entity2id.txt": "9\nx\t0\n", "relation2id.txt": "2\n", "train.txt": "8\t5\t1\n"}
    write(tmp_path / "Freebase", files)
    graph = load_graph(tmp_path, "Freebase", print)
    assert (graph.entity_count, graph.relation_count, graph.train.tolist()) == (9, 2, [[8, 1, 5]])


def test_name_maps_never_replace_another_file(tmp_path, capsys):
    write(tmp_path, {"relations.tsv": "mine"})
    store.leave_name_maps(load(tmp_path, {"train.txt": "a\tr\tb\n"}), tmp_path)
    assert (tmp_path / "entities.tsv").read_text() == "0\ta\n1\tb\n"
    assert (tmp_path / "relations.tsv").read_text() == "mine"
    assert "relations.tsv has other ids" in capsys.readouterr().err


def zipped(files):
    memory = io.BytesIO()
    with zipfile.ZipFile(memory, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return memory.getvalue()


@pytest.fixture
def mirror(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            status, body, missing = server.answer
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + missing))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        monkeypatch.setenv("MS_OPTIM_KGE_URL", f"http://127.0.0.1:{server.server_port}/sets/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_public_data_set_is_downloaded_once(mirror, tmp_path):
    mirror.answer = 200, zipped({"FB15k/train.txt": CLEAN, "../stray.txt": "x"}), 0
    for _ in range(2):
        assert named(load_graph(tmp_path / "data", "FB15k", print)) == TRIPLES
    assert mirror.asked == ["/sets/FB15k.zip"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["FB15k", "data", "train.txt"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, b"", 0), "404"),
        ((200, b"<html>", 0), "not a zip file"),
        ((200, b"PK", 98), "after 2 of 100 bytes"),
        ((200, zipped({"README": ""}), 0), "no train.txt"),
        ((200, zipped({"train.txt": CLEAN + "a\tb\n"}), 0), "line 4: expected 3 fields"),
        ((200, zipped({"train.txt": "a\tr\tb"}).replace(b"a\tr", b"c\tr"), 0), "Bad CRC"),
    ],
)
def test_a_failed_download_says_where_to_put_the_files(answer, cause, mirror, tmp_path):
    mirror.answer = answer
    with pytest.raises(OSError, match=cause) as raised:
        load_graph(tmp_path, "wn18", print)
    assert f"Put train.txt, valid.txt and test.txt in {tmp_path / 'wn18'}" in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_a_download_is_held_to_its_digest_and_its_published_counts(mirror, tmp_path):
    mirror.answer, notes = (200, zipped({"train.txt": CLEAN}), 0), []
    digest = hashlib.sha256(mirror.answer[1]).hexdigest()
    with pytest.raises(OSError, match=f"its SHA-256 is {digest}"):
        load_graph(tmp_path, "wn18", print, sha256="0" * 64)
    assert not list(tmp_path.iterdir())
    assert named(load_graph(tmp_path, "wn18", notes.append, sha256=digest)) == TRIPLES
    assert "the published wn18 40943 entities and 18 relations" in "".join(notes)


def test_gzip_files_are_read_in_place_of_missing_ones(tmp_path):
    graph = load(tmp_path, {"train.txt.gz": gzip.compress(CLEAN.encode("utf-16"))})
    assert named(graph) == TRIPLES


@pytest.mark.parametrize(
    "text",
    [
        "a\tr\tb\t0.5\nb\tr\tc\t2e1\n",
        "a,r,b,.5\nb,r,c,20\n",
        "weight;note;head;relation;tail\n0.5;x;a;r;b\n20.;y;b;r;c\n",
    ],
)
def test_weights(text, tmp_path):
    graph = load(tmp_path, {"train.txt": text}, weighted=True)
    assert named(graph) == [("a", "r", "b"), ("b", "r", "c")]
    assert graph.importance.tolist() == [0.5, 20]


@pytest.mark.parametrize("weight", ["0", "-1", "nan", "inf", "1e39", "1e-50", "0,5", "1_0"])
def test_a_weight_is_a_float32_above_zero(weight, tmp_path):
    with pytest.raises(ValueError, match=f"line 2: a weight must be .* found '{weight}'"):
        load(tmp_path, {"train.txt": f"a\tr\tb\t1\nb\tr\tc\t{weight}\n"}, weighted=True)


def test_an_unknown_data_set_is_not_downloaded(mirror, tmp_path):
    with pytest.raises(FileNotFoundError, match="did you mean 'wn18rr'"):
        load_graph(tmp_path, "WN18RR", print)
    assert not mirror.asked


def test_a_killed_download_is_cleared_by_the_next(mirror, tmp_path):
    mirror.answer = 200, zipped({"train.txt": CLEAN}), 0
    data = tmp_path / "data"
    for remains in moments_of(lambda: load_graph(data, "wn18", print), data):
        assert named(load_graph(remains, "wn18", print)) == TRIPLES
        assert [path.name for path in remains.rglob("*") if path.is_file()] == ["train.txt"]
