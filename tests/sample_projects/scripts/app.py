import logging

import hydra
import loop


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    say = logging.getLogger(__name__).info
    loop.train(config.x, config.optim.step, config.epochs, ".", config.resume, say)


if __name__ == "__main__":
    main()
