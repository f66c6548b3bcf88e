"""Reading Object Detection configs: as people save them, and as people get them wrong."""

import codecs
import itertools
import random
import re

import numpy as np
import pytest

from ms_optim import config
from ms_optim.config.outline import MAX_DEPTH
from ms_optim.config.pipeline import read_training
from ms_optim.config.source import MAX_BYTES
from tests.configs import PIPELINE, SCHEDULE_CASES, edited, minimal, saved

CHECKPOINT = '"checkpoints/birds/ckpt-0"'
CLIPPING = "gradient_clipping_by_norm: 10.0"


@pytest.mark.parametrize("case", SCHEDULE_CASES, ids=lambda case: case["name"])
def test_reference_cases(case):
    if case.get("error"):
        with pytest.raises(ValueError, match=r"^<text>, line 1: "):
            config.learning_rate_from_text(case["text"])
    else:
        rates = config.learning_rate_from_text(case["text"])(case["steps"])
        rounded = "atol 1e-6" in case["source"]
        np.testing.assert_allclose(rates, case["expected"], rtol=1e-12, atol=1e-6 * rounded)


def commented(comment, encoding):
    return edited("  optimizer {", f"  # {comment}\n  optimizer {{  # {comment}").encode(encoding)


def ignoring(fields):
    """In each place where unknown fields may stand."""
    unread = f"data_augmentation_options {{ {fields} }}"
    text = edited(CLIPPING, f"{unread} {CLIPPING} {unread}")
    return f"{fields}\nfork {{ {fields} }}\n{text}{fields}"


SAME = {
    "clean": PIPELINE,
    "crlf": PIPELINE.replace("\n", "\r\n"),
    "cr": PIPELINE.replace("\n", "\r"),
    "tabs": PIPELINE.replace(" ", "\t"),
    "no-break spaces": PIPELINE.replace(" ", "\xa0"),
    "one line": PIPELINE.split("\n", 1)[1].replace("\n", " "),
    "angles": PIPELINE.replace("{", "<").replace("}", ">"),
    "two marks": "\ufeff\ufeff" + PIPELINE,
    "end-of-file mark": PIPELINE + "\x1a",
    **{
        encoding: commented("学习率 { скорость", encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk")
    },
    "utf-16-be marked": codecs.BOM_UTF16_BE + PIPELINE.encode("utf-16-be"),
    "cp1252": commented('taux réglé… " }', "cp1252"),
    "shift_jis": commented("学習率の表", "shift_jis"),
    "separators in a comment": commented("a\u2028} \x85} \x0c}", "utf-8"),
    "control characters in a comment": commented("\x1b[1m bold \0", "utf-8"),
    "windows path": edited(CHECKPOINT, r'"C:\Users\Nia\x\models\u1\ckpt-0"'),
    "windows folder": edited(CHECKPOINT, r'"C:\Users\Nia\"  # the "old" one'),
    "windows folders in a row": ignoring(r"""a { b: "D:\a\" c: "E:\b\" d: 'F:\' }"""),
    "path ending in a backslash byte": edited(CHECKPOINT, '"データ/表"').encode("shift_jis"),
    "syntax in a string": edited(CHECKPOINT, r'"# } \" optimizer { //"'),
    "ignored scalars": ignoring("a: -inf; b: 1e999, c: 0x1F d: 99999999999999999999999 e: X"),
    "ignored lists": ignoring("a: [] b: ['x' 'y', \"z\"] c: [{ d: 1 }, < d: 2 >] e [{}] f []"),
    "ignored extensions": ignoring("[my.fork.option] { a: 1 } [my.number]: 3"),
    "an extension of train_config": edited(CLIPPING, f"[my.fork] {{ a: 1 }} [my.n]: 3 {CLIPPING}"),
    "fields that no sample has": edited(
        CLIPPING, f"summarize_gradients: true use_multiclass_scores: false {CLIPPING}"
    ),
    "ignored namesakes": ignoring("other { optimizer { sgd {} } train_config { num_steps: 1 } }"),
    "merged blocks": edited(CLIPPING, f"}} train_config {{ {CLIPPING}"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_however_it_was_saved(content, tmp_path):
    path = saved(tmp_path, content)
    rates = config.learning_rate_from_pipeline(path)([0, 50, 100, 899, 900])
    np.testing.assert_allclose(rates, [0.01, 0.025, 0.04, 0.04, 0.004], rtol=1e-12)
    training = read_training(str(path), None)
    assert (training.optimizer, training.num_steps) == ("Momentum", 1200)
    expected = {"momentum": 0.8, "convention": "tf1", "clip_norm": 10, "ema": 0.99}
    assert training.arguments == expected


def test_a_placeholder_for_num_steps_is_ignored(tmp_path):
    assert read_training(saved(tmp_path, edited("1200", "NUM_STEPS")), None).num_steps is None


def test_an_exported_rate_equals_the_default_it_was_rounded_from():
    text = "cosine_decay_learning_rate { learning_rate_base: 0.00019999999494757503 }"
    assert config.learning_rate_from_text(text)(5000) == pytest.approx(0.0002)


def with_rate(kind, *fields):
    return minimal(rate="\n".join(["", f"{kind}_learning_rate {{", *fields, "}"]))


WRONG = [
    (edited("step: 900", "step: 90"), 22, "step 90 follows step 100 on line 18"),
    (edited("step: 900", ""), 21, r"step 0 \(the default\) follows step 100"),
    (edited("step: 100", "step: 0"), 18, "warmup needs a first step above 0"),
    (edited("step: 900", "step: 9e2"), 22, "step: 9e2.*Couldn't parse integer"),
    (edited("step: 900", "step: 4294967296"), 22, "out of range: 4294967296"),
    (edited("step: 900", "step: 1,900"), 22, "step: 1, 900.*cannot hold a comma"),
    (edited("4e-3", "-4e-3"), 23, r"learning_rate must be in \[0, inf\), got -0.004"),
    (edited("4e-3", "nan"), 23, "got nan"),
    (edited("4e-3", "4e300"), 23, "must fit in float32"),
    (edited("4e-3", "0,004"), 23, "rate: 0, 004.*cannot hold a comma"),
    (edited("warmup:", "warm_up:"), 25, "has no field 'warm_up'; did you mean 'warmup'"),
    (edited("moving_average_decay", "moving_avg"), 30, "optimizer has no field 'moving_avg'"),
    (edited("momentum_optimizer:", "sgd:"), 13, "the known ones are adam_optimizer, mom"),
    (edited("0.99", "1.5"), 30, r"moving_average_decay must be in \[0, 1\], got 1.5"),
    (edited("value: 0.8", "value: 0.8 [my.option]: 1"), 28, "has no field"),
    (edited("batch_size: 16", "batch_size 16"), 10, 'batch_size 16.*Expected ":" or "{"'),
    (edited("batch_size: 16", "batch_size: $N"), 10, r"Invalid field value: \$"),
    (edited(CLIPPING, f"// {CLIPPING}"), 32, "comments begin with #, not //"),
    (edited(CLIPPING, "freeze_variables: [\n'a',\n'(',\n'c']"), 34, r"'\(' is no regular expr"),
    (edited(CLIPPING, "freeze_variables: 'é'").encode("cp1252"), 32, "save the file as UTF-8"),
    (edited(CLIPPING, "fine_tune_checkpoint_version: v2"), 32, "no value named v2"),
    (edited(CHECKPOINT, CHECKPOINT[:-1]), 11, "has no closing quote"),
    (edited("true\n        }", "true"), 9, "unbalanced braces: the '{' of train_config is never"),
    (edited("1200\n}", "1200\n}}"), 34, "unbalanced braces: this '}' closes nothing"),
    (edited("1200\n}", "1200\n>"), 34, "'>' cannot close the '{' of train_config on line 9"),
    (edited("  optimizer {", "  optimiser {"), 12, "no field 'optimiser' .* mean 'optimizer'"),
    ("\ntrain_config { batch_size: 1 }", 2, "there is no optimizer block in train_config"),
    (edited("clipping_by", "clip_by"), 32, "'gradient_clip_by_norm' .* 'gradient_clipping_by_no"),
    (edited(CLIPPING, "freeze_variable: ['a']"), 32, "did you mean 'freeze_variables'"),
    (edited(CLIPPING, "weight_decay { l2: 1 }"), 32, "'weight_decay' .delete it if a fork"),
    (edited(CLIPPING, "use_moving_average: false"), 32, "belongs in optimizer, not in train_c"),
    (PIPELINE + CLIPPING, 38, "belongs directly in train_config, not in the file"),
    (PIPELINE + "train_confg { num_steps: 1 }", 38, "did you mean 'train_config'"),
    (edited(CLIPPING, f"data_augmentation_options {{ {CLIPPING} }}"), 32, "not in data_augm"),
    (edited(CHECKPOINT, "\u201cckpt\u201d"), 11, "left double quotation mark"),
    (edited("batch_size:", "batch_size\uff1a"), 10, "fullwidth colon"),
    (b"\n\x08\x5a\0\1", 2, "a config is plain text.*control character"),
    ("\nhello", 2, 'Expected ":" or "{" after hello'),
    (PIPELINE + "version:\n\n", 38, "at `version:`: Invalid field value"),
    ("", 1, "there is no optimizer block in the file"),
    ("\ntrain_config {\noptimizer {}}", 3, "optimizer needs one of rms_prop_optimizer, "),
    ("train_config { optimizer {\nadam_optimizer {}}}", 2, "learning_rate needs one of constant_"),
    (minimal("rms_prop", "\nepsilon: 0"), 4, r"epsilon must be in \(0, inf\), got 0"),
    (with_rate("exponential_decay", "decay_steps: 5", "decay_steps: 0"), 6, "at least 1, got 0"),
    (with_rate("cosine_decay", "total_steps: 5000"), 5, r"longer than the run: .*10000 \(the def"),
    (with_rate("cosine_decay", "", "warmup_learning_rate: 1"), 6, "the warm-up would go down"),
    (with_rate("manual_step", "schedule: [{ step: 5 },", "{ step: 4 }]"), 6, "5 on line 5"),
    (with_rate("manual_step"), 4, "needs at least one schedule"),
    ("\n" + "a {" * (MAX_DEPTH + 1), 2, f"nest beyond the limit of {MAX_DEPTH}"),
]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize(("content", "line", "cause"), WRONG, ids=[case[2] for case in WRONG])
def test_an_error_names_the_file_the_line_and_the_cause(content, line, cause, newline, tmp_path):
    path = saved(tmp_path, content)
    path.write_bytes(path.read_bytes().replace(b"\n", newline))
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}, line {line}: .*{cause}"):
        read_training(path, None)


def test_the_limits_themselves_are_allowed(tmp_path):
    text = "a {" * MAX_DEPTH + "}" * MAX_DEPTH + PIPELINE
    path = saved(tmp_path, text.ljust(MAX_BYTES, "#"))
    assert config.learning_rate_from_pipeline(path)(0) == 0.01


def test_a_run_of_backslashes_is_read_whole(tmp_path):
    pattern = "\\" * 50_002 + r"\d1"
    text = edited(CLIPPING, "freeze_variables: '" + pattern.replace("\\", r"\\") + "'")
    (frozen,) = read_training(saved(tmp_path, text), None).frozen
    assert frozen.compiled.pattern == pattern


def test_a_pattern_too_long_to_compile_quickly_is_refused(tmp_path):
    text = edited(CLIPPING, f"freeze_variables: '{'a' * 50_000}|{'a' * 50_000}'")
    with pytest.raises(ValueError, match="line 32: freeze_variables is over 100,000 characters"):
        read_training(saved(tmp_path, text), None)


def test_a_larger_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"pipeline\.config is larger than the limit of 1,048,576"):
        config.learning_rate_from_pipeline(saved(tmp_path, PIPELINE.ljust(MAX_BYTES + 1)))


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match="text must be a str or bytes, got None"):
        config.learning_rate_from_text(None)
    with pytest.raises(TypeError, match="path must be a file's name, got 0"):
        config.learning_rate_from_pipeline(0)


def test_any_short_text_gives_a_located_error():
    words = [*"{}<>[]:,1", "a", "'s'", "constant_learning_rate"]
    for length in (1, 2, 3):
        for chosen in itertools.product(words, repeat=length):
            if chosen[0] != words[-1] or chosen[1:] not in (("{", "}"), ("<", ">")):
                with pytest.raises(ValueError, match=r"^<text>, line [1-3]: "):
                    config.learning_rate_from_text("\n".join(chosen))


def test_damage_gives_a_result_or_a_located_error(tmp_path):
    generator, refused = random.Random(0), 0
    pieces = [*"{}<>[]:,;\"'\\#\n-0", "", " x ", "é", "schedule", "freeze_variables: "]
    for _ in range(400):
        text = PIPELINE
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(text))
            text = text[:start] + generator.choice(pieces) + text[start + generator.randrange(3) :]
        try:
            read_training(saved(tmp_path, text), None)
        except ValueError as error:
            assert re.search(r"pipeline\.config, line \d+: ", str(error)), text
            refused += 1
    assert 100 < refused < 400
