"""The Gradio demo. It needs the optional dependencies of the extra `demo`."""
