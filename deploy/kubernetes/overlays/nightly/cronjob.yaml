# Makes the Job into the template of a CronJob.
- op: replace
  path: /spec/template/spec/containers/0/args
  value:
    # The Job's name ends with its scheduled minute, so a retry after midnight still takes the same day.
    - |
      day=${DATE:-`date -u -d "@$(( ${JOB_NAME##*-} * 60 - 86400 ))" +%F`}
      exec gpu-etl submit /mnt/workflow/workflow.yaml --engine=cpu \
        --var DATE="$day" --var PREV=`date -u -d "$day - 1 day" +%F`
- {op: add, path: /spec/template/spec/containers/0/command, value: [sh, -ec]}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: JOB_NAME
    valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
- {op: move, from: /spec, path: /job}
- op: add
  path: /spec
  value:
    schedule: 0 3 * * *
    timeZone: Etc/UTC
    concurrencyPolicy: Forbid  # each day starts from the workflow of the one before
    jobTemplate: {}
- {op: move, from: /job, path: /spec/jobTemplate/spec}
- {op: replace, path: /kind, value: CronJob}
