import json

from resift import load


def test_only_the_best_answer_is_relevant(shared):
    collection = load(shared / "native/nfl6")
    texts = dict(collection.corpus)
    assert (len(collection.queries), len(set(texts.values())), len(texts)) == (109, 279, 279)
    for item in json.loads((shared / "native/nfl6/nfL6.json").read_bytes()):
        grades = {texts[passage_id]: grade for passage_id, grade in collection.qrels[item["id"]].items()}
        assert grades == dict.fromkeys(item["nbestanswers"], 1) | {item["answer"]: collection.relevance_level}
