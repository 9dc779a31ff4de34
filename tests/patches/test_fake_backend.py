from tests.support import once, run_python


@once
def test_the_fake_backend_takes_the_devices_tensors():
    code = """
        import torch, torch.distributed as dist, torch_tenon
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        assert dist.new_group([1, 2]) == dist.GroupMember.NON_GROUP_MEMBER
        for group in (None, dist.new_group([0, 1])):
            x = torch.arange(3.0, device="tenon")
            dist.all_reduce(x, group=group)
            dist.barrier(group, device_ids=[0])
            assert x.tolist() == [0, 1, 2]
    """
    run_python(code, TENON_DRIVER="sim")
