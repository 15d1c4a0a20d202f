"""Passes gRPC calls on to buildbox-casd unchanged, but for the API versions that it announces.

It starts at 2.1, and Bazel 7 insists on 2.0. Arguments: the server's port, and the one to serve.
"""

import concurrent.futures
import sys

import grpc
from buildstream._protos.build.bazel.remote.execution.v2 import remote_execution_pb2 as api

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", UNLIMITED)


def from_version_2_0(data):
    capabilities = api.ServerCapabilities.FromString(data)
    capabilities.low_api_version.minor = 0
    return capabilities.SerializeToString()


class Forward(grpc.GenericRpcHandler):
    def service(self, call):
        name = call.method.rpartition("/")[2]

        def forward(requests, context):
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
