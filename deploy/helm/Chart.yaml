apiVersion: v2
name: jobrelay
description: A job layer for slow, paid, asynchronous APIs. It needs Kafka, PostgreSQL and a bucket of your own.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
