"""From a model or a Dynamo graph to a dense ATen graph. Most of the private torch APIs that we use are here."""
