"""A plain FastAPI server round `predict_proba`, as one would first write it, in both its styles."""

import argparse

import numpy as np
import uvicorn
import xgboost
from fastapi import FastAPI
from pydantic import BaseModel

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--port", type=int)
arguments = parser.parse_args()
model = xgboost.XGBClassifier(n_jobs=1)
model.load_model(arguments.model)
position = {name: column for column, name in enumerate(model.feature_names_in_)}
app = FastAPI()


class Body(BaseModel):
    rows: list[dict[str, float]]


@app.post("/def")
def predict(body: Body) -> dict[str, list[bool]]:
    X = np.zeros((len(body.rows), len(position)), np.float32)
    for cells, row in zip(X, body.rows, strict=True):
        cells[[position[name] for name in row]] = list(row.values())
    return {"flagged": (model.predict_proba(X, validate_features=False)[:, 1] > 0.5).tolist()}


@app.post("/async")
async def predict_async(body: Body) -> dict[str, list[bool]]:
    return predict(body)


uvicorn.run(app, host="127.0.0.1", port=arguments.port, access_log=False, log_level="warning")
