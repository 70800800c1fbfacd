"""Works on tokens: masks, rewinds, near misses and grammars. It promises nothing but blocked ids."""
