"""Public checkpoints on judged pairs."""

import numpy as np
import pytest
import torch
import transformers
from tiny import compute_reference_outputs

import resift
from resift import Reranker

MULTILINGUAL = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
RERANKERS = [
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L12-v2",
    "cross-encoder/ms-marco-TinyBERT-L2-v2",
    "cross-encoder/stsb-distilroberta-base",
    MULTILINGUAL,
]
# Written for this test. Each query is paired with every passage.
NON_ENGLISH = {
    "Wie lange muss ein Ei kochen?": "Nach fünf Minuten ist das Eigelb noch weich, nach zehn ist es hart.",
    "quanto tempo cuoce la pasta": "Gli spaghetti cuociono in circa nove minuti in abbondante acqua salata.",
    "сколько варить рис": "Белый рис варят под крышкой около пятнадцати минут, бурый вдвое дольше.",
    "煮鸡蛋需要几分钟": "水开以后再煮七八分钟，鸡蛋就熟了；捞出放进冷水里更容易剥壳。",
    "ご飯の炊き方": "米を研いで三十分水に浸し、弱火で十二分炊いてから十分蒸らします。",
    "كم دقيقة يسلق البيض": "يسلق البيض عشر دقائق تقريبا حتى يتماسك الصفار تماما.",
    "चावल कैसे पकाएं": "एक कप चावल में दो कप पानी डालकर धीमी आंच पर पंद्रह मिनट पकाएं।",
    "luộc trứng bao lâu": "Luộc trứng khoảng bảy phút thì lòng đỏ vừa chín tới.",
}


@pytest.fixture(scope="module")
def pairs(shared):
    """Three candidates of each query."""
    collection = resift.load(shared / "trec-dl-2019")
    ids = [(query, doc_id) for query, hits in collection.candidates.items() for doc_id in list(hits)[::34]]
    texts = collection.passages(doc_id for _, doc_id in ids)
    return [(collection.queries[query], texts[doc_id]) for query, doc_id in ids]


def assert_fp32_parity(directory, pairs, max_length=512):
    expected = compute_reference_outputs(directory, pairs, max_length)[:, 0]
    for engine in ("native", "openvino", "torch"):
        reranker = Reranker(
            directory, engine=engine, precision="fp32", long="truncate", max_length=max_length
        )
        np.testing.assert_allclose(reranker.logits(pairs), expected, atol=1e-3)
        np.testing.assert_allclose(reranker.logits(pairs[:1]), expected[:1], atol=1e-3)


@pytest.mark.parametrize("name", RERANKERS)
def test_fp32_matches_transformers(hub, pairs, name):
    too_long = (pairs[0][0], " ".join(passage for _, passage in pairs[:12]))
    assert_fp32_parity(hub(name), [*pairs[::16], *NON_ENGLISH.items(), too_long])


@pytest.mark.parametrize("name", RERANKERS)
def test_auto_error_is_under_four_percent_of_the_standard_deviation(hub, pairs, name):
    hub(name)
    auto = Reranker(name)
    exact = Reranker(name, precision="fp32")
    expected = exact.logits(pairs)
    error = np.abs(auto.logits(pairs) - expected).mean()
    assert error < 0.04 * expected.std()
    if name == MULTILINGUAL:
        # These pairs share one topic, so their variance is small. The baseline is the error on English.
        non_english = [(query, passage) for query in NON_ENGLISH for passage in NON_ENGLISH.values()]
        assert np.abs(auto.logits(non_english) - exact.logits(non_english)).mean() <= 1.25 * error


def test_modernbert_base_with_a_head(pairs, tmp_path, hub):
    directory = hub("answerdotai/ModernBERT-base")
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory, num_labels=1)
    model.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.save_pretrained(tmp_path)
    long_pair = (pairs[0][0], " ".join(passage for _, passage in pairs[:24]))
    assert len(tokenizer(*long_pair)["input_ids"]) > 1100
    assert_fp32_parity(tmp_path, [*pairs[:3], long_pair], max_length=1100)
