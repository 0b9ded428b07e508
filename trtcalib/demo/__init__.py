"""A small depthwise CNN and 1,500 Fashion-MNIST images; see CREDITS.md."""
