# Scales a Deployment of workers that each run `admitq worker --resources cpu=4`. See docs/scaling.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: admitq-worker
spec:
  scaleTargetRef:
    name: admitq-worker
  minReplicaCount: 0
  maxReplicaCount: 20
  pollingInterval: 15
  cooldownPeriod: 300
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # KEDA divides this by the threshold to get the number of workers, so it includes what runs.
        query: >-
          sum(admitq_demand_wanted{resource="cpu"})
          + (sum(admitq_pool_used{resource="cpu"}) or vector(0))
        threshold: "4"
        # With no scheduler the demand is missing, which must not count as 0.
        ignoreNullValues: "false"
