apiVersion: v2
name: triptych
description: A disaggregated serving cluster for multimodal models, on KubeRay 1.7 or later
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
