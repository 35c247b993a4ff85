"""From a model or a Dynamo graph to a dense ATen graph."""
