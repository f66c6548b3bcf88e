#!/usr/bin/env bash
# Tests the score functions, then trains, saves, evaluates and queries on a generated graph.
set -euo pipefail

usage() {
    echo "Usage: $0 MODE DEVICE   (MODE: pynative or graph; DEVICE: cpu or gpu)" >&2
    exit 2
}

fail() {
    echo "FAIL: $*" >&2
    exit 1
}

[[ $# -eq 2 ]] || usage
mode=$1
case $mode in pynative | graph) ;; *) usage ;; esac
case $2 in
    cpu | CPU) device=CPU gpu=-1 ;;
    gpu | GPU) device=GPU gpu=0 ;;
    *) usage ;;
esac

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
command -v "$python" >/dev/null || fail "$python is missing; set PYTHON"
[[ $python != */* || $python == /* ]] || python=$PWD/$python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cd "$root"
MS_OPTIM_TEST_DEVICE=$device "$python" -m pytest -q --full tests/st/kge/test_kge_scores.py -k "$mode" ||
    fail "score functions"

cd "$scratch"
"$python" "$root/tests/kge_support.py" data/toy

# check TITLE FIGURE MODEL [FLAG...]: FIGURE reaches 0.9, and the save gives the same figures.
check() {
    local title=$1 figure=$2 model=$3
    shift 3
    local common=(--model "$model" --dataset toy --hidden_dim 32 --mode "$mode" --gpu "$gpu")
    echo "== $title ($mode, $device)"
    rm -rf saved
    "$python" -m ms_optim kge train "${common[@]}" --batch_size 128 --neg_sample_size 16 \
        --lr 0.1 -adv --max_step 300 --valid --eval_interval 150 --test --save_emb saved "$@" |
        tee train.log || fail "$title: train"
    "$python" -m ms_optim kge eval "${common[@]}" --model_path saved >eval.log ||
        fail "$title: eval"
    awk -v name="$figure:" '/^Test/ && $3 == name { value = $4 } END { exit !(value >= 0.9) }' \
        train.log || fail "$title: the test $figure is below 0.9"
    diff <(grep '^Test' train.log) <(grep '^Test' eval.log) ||
        fail "$title: eval gives other figures than train"
}

check "DistMult" MRR DistMult

echo "== a query ($mode, $device)"
head -1 data/toy/train.txt >known
cut -f1 known >heads
cut -f2 known >relations
"$python" -m ms_optim kge predict --model_path saved --format 'h_r_*' --data_files heads relations \
    --raw_data --topK 5 --mode "$mode" --gpu "$gpu" || fail "predict"
cut -f1-3 result.tsv | grep -xFf known || fail "predict misses a known triple"

if [[ $device == GPU ]]; then
    workers=(--num_proc 2 --mix_cpu_gpu)
    check "mixed" MRR DistMult --mix_cpu_gpu
    check "asynchronous" MRR DistMult --mix_cpu_gpu --async_update
else
    workers=(--num_proc 2)
fi
# On CPU the primitive backend makes DistMult train with MindSpore's ops, in the chosen mode.
MS_OPTIM_BACKEND=primitive check "two processes" MRR DistMult "${workers[@]}" \
    --force_sync_interval 50
check "relation partition" MRR DistMult "${workers[@]}" --async_update --rel_part
# A translation cannot tell a symmetric relation's answers from the anchor's own group of five.
check "TransR in two processes" HITS@10 TransR "${workers[@]}" --async_update --rel_part
echo "All knowledge-graph checks passed ($mode, $device)"
