"""The runners for AWS Neuron. They may import the shared runners."""
