import json
import sys

# Given, so that no S3 client asks a metadata address for them.
S3_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def s3_server(host, port):
    return sys.executable, "-m", "moto.server", "-H", host, "-p", port


def s3_url(host, port):
    return f"s3://bucket/runs?endpoint_override={host}:{port}&scheme=http&region=us-east-1&allow_bucket_creation=true"


def driver(gates, **options):
    return sys.executable, "-m", "tests.launching.driver", gates, json.dumps(options)


def result_of(program):
    assert program.wait() == 0
    return json.loads(program.output.partition("result: ")[2].partition("\n")[0])
