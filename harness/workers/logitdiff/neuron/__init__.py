"""Adapters for the AWS Neuron stacks. The harness decides what to build; these build and run it."""
