"""Machine translation: routes, engines, a cache and output checks. Independent of classification."""
