"""From decoded images to the network's input: the evaluation transform and augmentation."""
