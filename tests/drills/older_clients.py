"""Lets Bazel 7, which speaks version 2.0 of the API, use buildbox-casd, which starts at 2.1.

It passes all calls on, but for two changes: the version that the server announces, and the field
in which a command names its outputs. Arguments: the server's port, and the one to serve.
"""

import concurrent.futures
import hashlib
import sys

import grpc
from buildstream._protos.build.bazel.remote.execution.v2 import remote_execution_pb2 as api
from buildstream._protos.build.bazel.remote.execution.v2 import remote_execution_pb2_grpc as stubs

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", UNLIMITED)
store = stubs.ContentAddressableStorageStub(channel)


def read(kind, digest):
    (blob,) = store.BatchReadBlobs(api.BatchReadBlobsRequest(digests=[digest])).responses
    return kind.FromString(blob.data)


def write(message):
    data = message.SerializeToString()
    digest = api.Digest(hash=hashlib.sha256(data).hexdigest(), size_bytes=len(data))
    store.BatchUpdateBlobs(api.BatchUpdateBlobsRequest(requests=[{"digest": digest, "data": data}]))
    return digest


def with_output_paths(data):
    request = api.ExecuteRequest.FromString(data)
    action = read(api.Action, request.action_digest)
    command = read(api.Command, action.command_digest)
    command.output_paths.extend(sorted([*command.output_files, *command.output_directories]))
    action.command_digest.CopyFrom(write(command))
    request.action_digest.CopyFrom(write(action))
    return request.SerializeToString()


def from_version_2_0(data):
    capabilities = api.ServerCapabilities.FromString(data)
    capabilities.low_api_version.minor = 0
    return capabilities.SerializeToString()


class Forward(grpc.GenericRpcHandler):
    def service(self, call):
        name = call.method.rpartition("/")[2]

        def forward(requests, context):
            requests = map(with_output_paths, requests) if name == "Execute" else requests
            try:
                for response in channel.stream_stream(call.method)(requests):
                    yield from_version_2_0(response) if name == "GetCapabilities" else response
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


server = grpc.server(concurrent.futures.ThreadPoolExecutor(128), [Forward()], options=UNLIMITED)
server.add_insecure_port(f"127.0.0.1:{sys.argv[2]}")
server.start()
server.wait_for_termination()
