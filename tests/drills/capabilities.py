"""Answers GetCapabilities for buildbox-casd, which announces API 2.1 where Bazel 7 insists on 2.0.

The arguments are buildbox-casd's port and the port to listen on.
"""

import concurrent.futures
import sys

import grpc
from buildstream._protos.build.bazel.remote.execution.v2 import remote_execution_pb2_grpc as api


class Capabilities(api.CapabilitiesServicer):
    def GetCapabilities(self, request, _context):
        with grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}") as channel:
            capabilities = api.CapabilitiesStub(channel).GetCapabilities(request)
        capabilities.low_api_version.minor = 0
        return capabilities


server = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
api.add_CapabilitiesServicer_to_server(Capabilities(), server)
server.add_insecure_port(f"127.0.0.1:{sys.argv[2]}")
server.start()
server.wait_for_termination()
