"""HTTP/2, gRPC and HTTP/1.1 framing, and the connections that carry it. Nothing here knows inference."""
