"""Saved views of the MLflow UI, so that a link opens on chosen charts. The format is that of its Share button."""

import json
from collections.abc import Mapping, Sequence

from syn2real.tracking.runs import PARENT_RUN_TAG, Run

SHARED_VIEW_TAG_PREFIX = "mlflow.sharedViewState."
COLOR_TAG = "mlflow.runColor"


def save_children_view(run: Run, tag: str, sections: Mapping[str, Sequence[str]]) -> str:
    """Save a view of a run's children, and return the URL fragment that opens it.

    The runs are not grouped, because the UI gives groups colours that cannot be chosen, and often equal ones.

    Args:
        run: The parent run.
        tag: Children are sorted by this tag, and those without it are not shown.
        sections: Metric names by heading. A metric under `curve/` is drawn as lines, and any other as bars. The UI
            appends its own charts of the other metrics.
    """
    state = {
        "searchFilter": f"tags.`{PARENT_RUN_TAG}` = '{run.id}' and tags.{tag} != ''",
        "orderByKey": f"tags.`{tag}`",
        "orderByAsc": True,
        "runsExpanded": {run.id: True},
        "runsHiddenMode": "SHOW_ALL",
        "isAccordionReordered": True,
        "compareRunSections": [
            {"uuid": heading, "name": heading, "display": True, "isReordered": True, "columns": 2, "cardHeight": 400}
            for heading, metrics in sections.items()
            if metrics
        ],
        "compareRunCharts": [
            {"uuid": metric, "metricKey": metric, "metricSectionId": heading}
            | ({"type": "LINE", "xAxisKey": "step", "lineSmoothness": 0} if "curve/" in metric else {"type": "BAR"})
            for heading, metrics in sections.items()
            for metric in metrics
        ],
    }
    experiment_id = run.client.get_run(run.id).info.experiment_id
    run.client.set_experiment_tag(experiment_id, SHARED_VIEW_TAG_PREFIX + run.id, json.dumps(state))
    query = f"workflowType=machine_learning&compareRunsMode=CHART&viewStateShareKey={run.id}"
    return f"#/experiments/{experiment_id}/runs?{query}"
