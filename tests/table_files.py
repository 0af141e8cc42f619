"""Writers of one table, given as a header and rows, in each file format and as each object in memory."""

import csv
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter


def list_dicts(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "strings_to_urls": False}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return path


def write_table(path, rows):
    """Write the rows in the format of the path's suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(rows)
        case ".json":
            path.write_text(json.dumps(list_dicts(rows), indent=2))
        case ".xlsx":
            write_workbook(path, Sheet1=rows)
        case ".feather":
            pl.DataFrame(list_dicts(rows)).write_ipc(path)
        case _:
            pq.write_table(pa.Table.from_pylist(list_dicts(rows)), str(path))
    return path


MEMORY_FORMATS = {
    "pandas": lambda rows: pd.DataFrame(list_dicts(rows)),
    "pandas with NA": lambda rows: pd.DataFrame(list_dicts(rows)).convert_dtypes(),
    "pandas with an index": lambda rows: pd.DataFrame(list_dicts(rows)).set_index(rows[0][0]),
    "polars": lambda rows: pl.DataFrame(list_dicts(rows)),
    "lazy polars": lambda rows: pl.LazyFrame(list_dicts(rows)),
    "pyarrow": lambda rows: pa.Table.from_pylist(list_dicts(rows)),
    "dicts": list_dicts,
    "generator": lambda rows: iter(list_dicts(rows)),
}


def get_contents(collection):
    """Everything that affects a result."""
    return list(collection.corpus), collection.queries, collection.qrels, collection.candidates
