import threading

from caffelite.caching import cached_property


def test_a_cached_property_holds_no_lock_while_it_computes():
    class Chain:
        def __init__(self, after=None):
            self.after = after

        @cached_property
        def waited(self):
            if self.after is None:
                return False
            other = threading.Thread(target=lambda: self.after.waited, daemon=True)
            other.start()
            other.join(30)
            return other.is_alive()

    chain = Chain(Chain())
    assert (chain.waited, vars(chain.after)["waited"]) == (False, False)
