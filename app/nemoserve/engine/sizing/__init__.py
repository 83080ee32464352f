"""Works out from `config.json` alone how much memory a model needs, and how it can be split over workers."""
