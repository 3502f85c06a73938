"""index.html: the whole report in one file that needs no network. The answer, the evidence, then the method."""
