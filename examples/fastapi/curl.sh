#!/bin/sh
# admitq's own HTTP routes, as a service in any language would use them. It needs only curl and sed.
set -eu
WEB=${1:-http://127.0.0.1:8321}

api() { # METHOD PATH [more for curl]
    method=$1 path=$2
    shift 2
    curl -sS --fail-with-body -X "$method" -H "Authorization: Bearer ${ADMITQ_WEB_TOKEN:-none}" \
        -H 'Content-Type: application/json' "$@" "$WEB/api/$path"
}
field() { sed -n "s/.*\"$1\":\"\([^\"]*\)\".*/\1/p"; }

# Run a named task. The same Idempotency-Key gives the same job, so a request is safe to repeat.
summarize() {
    api POST tasks/summarize -H "Idempotency-Key: example-$$" \
        -d '{"args": ["Queues take turns at the vendor"], "kwargs": {"words": 3}}'
}
reply=$(summarize)
job=$(echo "$reply" | field id)
echo "job: $job"
echo "the same job: $(summarize | field id)"

summary=
for _ in $(seq 300); do
    summary=$(api GET "jobs/$job" | field summary)
    [ -z "$summary" ] || break
    sleep 0.2
done
echo "result: ${summary:?the job has not finished; is a worker running?}"

# Hold a slot on the model server. A caller renews well within the lease, and leaves if it is asked to stop.
grant=$(api POST grants \
    -d '{"queue": "chat", "resources": {"slots": 1}, "limits": ["vendor"], "max_wait": 30, "lease": 60}')
token=$(echo "$grant" | field token)
echo "granted: $(echo "$grant" | field node)"
echo "renewed: $(api PUT "grants/$token")"
api DELETE "grants/$token"
echo "given back"
