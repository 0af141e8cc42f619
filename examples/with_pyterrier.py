"""Re-rank a first stage's results in PyTerrier. Needs: pip install pyterrier"""

import pandas as pd
import pyterrier as pt

from resift.integrations.pyterrier import ResiftReranker

results = pd.DataFrame(
    [
        ("1", "d1", 3.0, 0, "The path to the tea gardens is long, steep and green."),
        ("1", "d2", 2.0, 1, "Steep green tea for two minutes."),
        ("1", "d3", 1.0, 2, "Kites need wind."),
    ],
    columns=["qid", "docno", "score", "rank", "text"],
)
retriever = pt.Transformer.from_df(results)  # Replace with a retriever that returns a text column.
pipeline = retriever % 100 >> ResiftReranker()

for row in pipeline.search("how long should green tea steep").itertuples():
    print(f"{row.score:.3f} {row.text}")
