def model_card(c): return ""
