"""Do captions carry opinion, or lack variety?"""

SENTIMENT_MODEL = "cardiffnlp/twitter-roberta-base-sentiment-latest"
EMBEDDING_MODEL = "google-bert/bert-base-uncased"
STRONG = 0.5  # A sentiment beyond this, either way, is strong.
