from tests.support import DRIVERS, once, run_python

pytestmark = once


def test_injected_faults_surface_once_and_the_process_goes_on():
    done = run_python(
        """
        import torch, torch_tenon

        x = torch.eye(3).tenon()  # The first allocation fails and is retried. The first copy works.
        print(torch.tenon.memory_stats()["num_alloc_retries"])
        for work in (x.clone, lambda: x @ x):
            work()
            try:
                torch.tenon.synchronize()
            except RuntimeError as error:
                print(error)
        print((x @ x).cpu().sum().item())
        """,
        **DRIVERS["sim3"],
        TENON_SIM_FAULT="allocation:1,copy:2,kernel:1",
    )
    retries, copy, kernel, afterwards = done.stdout.splitlines()
    assert retries == "1"
    assert "sim driver" in copy
    assert "aten::copy_" in copy
    assert "aten::mm" in kernel
    assert "injected kernel fault" in kernel
    assert afterwards == "3.0"
