"""The code file of every registered MLflow model. It is copied into the model, and run from there."""

import importlib
import sys
from pathlib import Path
from typing import Any

import pandas
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


class CheckpointModel(PythonModel):
    """Serves a syn2real checkpoint."""

    def load_context(self, context: Any) -> None:
        """Load the checkpoint with the installed syn2real, or else with the copy in the model.

        Args:
            context: Its artifacts are `checkpoint`, and `code`, a zip file of syn2real and of any custom model's file.
        """
        sys.path.append(context.artifacts["code"])
        serving = importlib.import_module("syn2real.commands.serving")
        self.predict_function = serving.load_predict_function(Path(context.artifacts["checkpoint"]))

    def predict(self, context: Any, model_input: pandas.DataFrame, params: dict[str, Any] | None = None) -> Any:
        """Return a detector's contacts, or a generator's images.

        Args:
            context: Unused.
            model_input: A mapping of the signature's names to arrays. With any more exact type, MLflow would try to
                infer another signature.
            params: The signature's parameters.
        """
        return self.predict_function(**model_input, **params or {})


set_model(CheckpointModel())
