"""Picks the sender for a job. Each is imported only when it is used, because gRPC and aiohttp are slow to load."""

from loadgen.targets.base import Job, Sender


def make_sender(job: Job) -> Sender:
    transport = job.plan.transport
    if job.plan.service.kind == "openai":
        from loadgen.targets.openai.sender import OpenAiSender

        return OpenAiSender(job)
    if job.plan.service.kind == "triton_c_api":
        from loadgen.targets.c_api.sender import CApiSender

        return CApiSender(job)
    if job.input_slices is not None:
        from loadgen.targets.kserve.copy_sender import StagedSender

        return StagedSender(job, job.input_slices, make_sender)
    if transport.client == "tritonclient":
        from loadgen.targets.kserve.sdk import SdkSender, SdkStreamSender

        return SdkStreamSender(job) if transport.streaming else SdkSender(job)
    if job.plan.connection.protocol == "http":
        from loadgen.targets.kserve.http import HttpSender

        return HttpSender(job)
    from loadgen.targets.kserve.grpc import StreamSender, UnarySender

    return StreamSender(job) if transport.streaming else UnarySender(job)
