"""OpenVINO's IR: an XML file with the graph, and a `.bin` file beside it with the weights."""
