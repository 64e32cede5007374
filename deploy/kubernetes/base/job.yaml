apiVersion: batch/v1
kind: Job
metadata:
  name: gpu-etl
spec:
  backoffLimit: 6  # input that has not landed exits with 75, and is tried again like any other failure
  podFailurePolicy:
    rules:
      - action: Ignore  # pre-emption is no failure: the next pod resumes
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob  # a wrong workflow file, or data that fails its checks, will be so again
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: gpu-etl
          args: [submit, /mnt/workflow/workflow.yaml, --engine=cpu]
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {cpu: "8", memory: 32Gi}
          volumeMounts:
            - {name: workflow, mountPath: /mnt/workflow, readOnly: true}
      volumes:
        - name: workflow
          configMap: {name: gpu-etl-workflow}
