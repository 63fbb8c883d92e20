import pytest
from verdicts import all_names, assert_named, compared

SCRIPT = "train.py"
HEALTHY = [
    ("", "pieces=2,trims", "match"),
    ("", "ranks=2,pieces=2", "match"),
    ("", "ranks=2,layout=fsdp", "match"),
    ("", "ranks=2,layout=dtensor", "match"),
    ("", "ranks=2,layout=tensor", "match"),
    ("", "autocast", "noise"),
    ("", "op", "match"),
    ("clip=0.1", "scaler=1024", "match"),
    ("dropout=0.2", "checkpoint=reentrant", "match"),
    ("dropout=0.2,functional-dropout=0.1,no-dropout", "pieces=2", "match"),
    ("statistics", "ranks=2", "match"),
]
MISTAKES = [
    ("", "seed=1", "weights", None, "Check the seed"),
    ("", "ranks=2,layout=by-hand,rank-seed", "weights", "replicas", "start apart"),
    ("", "other-order", "data", "data_order", "another order"),
    ("", "ranks=2,same-batch", "data", "same_batch", "not split among the ranks"),
    ("", "smoothing=0.1", "loss", "label_smoothing", "0.1"),
    ("", "pieces=2,mean-of-means", "loss", "mean_of_means", "mean of means"),
    ("", "counts-padding", "loss", "loss_mask", "padding"),
    ("", "detached", "backward", "no_gradient", "embed.weight"),
    ("dropout=0.2", "checkpoint,anew", "backward", "redrawn_dropout", "drawn anew"),
    ("", "pieces=2,clears-early", "gradients", "not_accumulated", "last micro-batch"),
    ("", "ranks=2,layout=by-hand,sums", "gradients", "gradient_factor", "world size"),
    ("", "ranks=2,layout=by-hand,forgets-norms", "gradients", "not_reduced", "norm.weight"),
    ("clip=0.1", "scaler=1024,clips-scaled", "gradients", "clipping_order", "before they are unscaled"),
    ("", "eps=1e-6,autocast", "optimizer", "optimizer_epsilon", "1e-06"),
    ("", "beta2=0.95", "optimizer", "betas", "beta2 0.95"),
    ("", "left-out", "optimizer", "left_out", "head.weight"),
    ("optimizer=own", "hidden-beta2=0.9", "optimizer", "betas", "Its settings do not say so"),
    ("optimizer=none", "lr=2", "optimizer", "learning_rate", "2 times"),
    ("statistics", "lr=2", "optimizer", "learning_rate", "2 times"),
    ("start=2,steps=2", "lr=1.01", "optimizer", "learning_rate", "0.00303"),
]
OTHERS = [("", "ranks=2,layout=tensor,bias-on-each"), ("dropout=0.2", "pieces=2")]
RUNS = all_names(HEALTHY, MISTAKES, OTHERS)


@pytest.mark.parametrize(("golden", "change", "verdict"), HEALTHY)
def test_another_way_to_the_same_update_is_no_fault(runs, golden, change, verdict):
    assert compared(runs, golden, change).verdict == verdict


@pytest.mark.parametrize(("golden", "change", "stage", "kind", "words"), MISTAKES)
def test_one_mistake_is_one_culprit_with_its_cause(runs, golden, change, stage, kind, words):
    assert_named(compared(runs, golden, change), stage, kind, words)


def test_a_bias_that_each_rank_adds_is_named_at_its_layer(runs):
    report = compared(runs, *OTHERS[0])
    assert_named(report, "forward", "bias", "added 2 times: on each rank")
    assert report.culprits[0].module == "blocks.0.down"


def test_other_random_masks_neither_pass_nor_fail(runs):
    report = compared(runs, *OTHERS[1])
    assert report.verdict == "inconclusive"
    assert "--no-dropout" in report.headline
