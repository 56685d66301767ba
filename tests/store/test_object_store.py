"""Backups to a real S3 server on loopback."""

import boto3
import pytest
from moto.server import ThreadedMotoServer

NAMES = ["conf[val].png", "confv.png", "what?.txt", "whats.txt", "a*/b.txt", "own.partial"]


@pytest.fixture
def s3(project):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    project.env |= {name.upper(): value for name, value in keys.items()}
    project.env |= {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}
    project.env |= {"AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}
    client = boto3.client("s3", "us-east-1", endpoint_url=url, **keys)
    client.create_bucket(Bucket="bucket")
    yield client
    server.stop()


def test_names_stay_text_a_marked_folder_is_empty_and_lost_files_are_sent_again(project, s3):
    project.write("work.py", f"""
        def fit(trial):
            (trial.folder / "a*").mkdir()
            for name in {NAMES}:
                (trial.folder / name).write_text(name)
    """)  # fmt: skip
    step = {"name": "fit", "type": "train", "function": "work:fit"}
    project.pipeline(step, backup="s3://bucket/run[1]")
    s3.put_object(Bucket="bucket", Key="run[1]/", Body=b"")
    prefix = "run[1]/workers/fit/0/"

    def stored():
        listed = s3.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", ())
        read = {o["Key"]: s3.get_object(Bucket="bucket", Key=o["Key"])["Body"] for o in listed}
        return {key.removeprefix(prefix): body.read().decode() for key, body in read.items()}

    assert "failed" not in project.run()
    assert stored() == {"log.txt": "", **{name: name for name in NAMES}}
    s3.delete_object(Bucket="bucket", Key=prefix + NAMES[0])
    s3.put_object(Bucket="bucket", Key=prefix + NAMES[1], Body=bytes(len(NAMES[1])))
    assert "failed" not in project.run()
    assert stored() == {"log.txt": "", **{name: name for name in NAMES}}
