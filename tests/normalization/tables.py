"""Normalizations of plain columns."""

import numpy as np
import pyarrow as pa
import torch

from reagent_lite.data.encode import encode_features, is_text
from reagent_lite.normalization import fit_table
from reagent_lite.normalization.module import Normalizer
from reagent_lite.timeline import TableSchema


def structs(columns):
    return pa.StructArray.from_arrays([pa.array(each) for each in columns.values()], list(columns))


def fit(columns, **options):
    states = structs(columns)
    types = {field.name: "text" if is_text(field.type) else "number" for field in states.type}
    schema = TableSchema(action_kind="discrete", state_features=types, actions=["a", "b"])
    return fit_table(pa.table({"state_features": states}), schema, {"normalization": options})


def apply(normalization, columns):
    raw = encode_features(structs(columns), normalization.inputs.state_features)
    return Normalizer(normalization.state)(torch.tensor(raw)).numpy()


def every_shape(rows=20_000, seed=0):
    """By name: a column, and the kind that it should get."""
    rng = np.random.default_rng(seed)
    return {
        "bell": (rng.normal(5, 2, rows), "continuous"),
        "tiny": (rng.normal(0, 1e-4, rows), "continuous"),
        "bounded": (rng.random(rows), "continuous"),
        "cosine": (np.cos(rng.uniform(-np.pi, np.pi, rows)), "continuous"),
        "timestamp": (1.7e9 + rng.uniform(0, 60, rows), "continuous"),
        "age": (rng.integers(18, 80, rows), "continuous"),
        "count": (rng.poisson(4, rows), "continuous"),
        "gaps": (np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)), "continuous"),
        "flag": (rng.random(rows) < 0.1, "binary"),
        "rate": (rng.beta(0.3, 20, rows), "probability"),
        "spend": (rng.lognormal(3, 2, rows), "boxcox"),
        "visits": (rng.negative_binomial(0.5, 0.02, rows), "boxcox"),
        "wild": (rng.standard_cauchy(rows), "quantile"),
        "mostly_zero": ((rng.random(rows) < 0.02) * rng.uniform(5, 50, rows), "quantile"),
        "code": (rng.choice(60, rows, p=rng.dirichlet(np.ones(60))), "enum"),
        "large_id": (2**52 + rng.integers(5, size=rows), "enum"),
        "country": (rng.choice(["de", "fr", "jp"], rows), "category"),
        "same": (np.full(rows, 7.0), "constant"),
        "empty": (np.full(rows, np.nan), "constant"),
    }


def columns_of(shapes):
    return {name: values for name, (values, _) in shapes.items()}
