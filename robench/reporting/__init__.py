"""Tables, figures and the HTML page. This package reads stored results and never runs a model."""
