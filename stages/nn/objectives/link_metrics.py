"""What the name of a metric for links says. Plans ask, so this imports nothing large."""

import re

AREA_METRICS = "roc_auc", "average_precision"
RANKING_METRICS = "mrr", "hits@K", "recall@K", "ndcg@K"
LINK_METRICS = *AREA_METRICS, *RANKING_METRICS
DEFAULT_LINK_METRIC = "roc_auc"


def general_name(metric: str) -> str:
    """Return `hits@K` for `hits@20`, and a name with no cutoff as it is."""
    return re.sub(r"@[1-9]\d{0,8}\Z", "@K", metric)


def is_link_metric(name: str) -> bool:
    return general_name(name) in LINK_METRICS and not name.endswith("@K")


def cutoff(metric: str) -> int:
    """Return its K, or 0 if it has none."""
    return int(metric.partition("@")[2] or 0)


def is_by_source(metric: str) -> bool:
    """Tell whether it is a mean over sources, each judged by its top K. The others are over the held-out pairs."""
    return general_name(metric) in ("recall@K", "ndcg@K")
